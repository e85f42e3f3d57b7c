"""The official clients against the server at STRATA_URL, which clients.rs starts."""

import json
import math
import os
import unittest
from collections.abc import Callable
from typing import Any, Literal

import anthropic
import openai
import pydantic

URL = os.environ["STRATA_URL"]
QUESTION: list[Any] = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER: list[Any] = [{"role": "user", "content": "What is the weather in Paris?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Paris"]}},
    "required": ["city"],
}
FORECAST = "It is 23 degrees and sunny in Paris."


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]
    is_large: bool


class OpenAI(unittest.TestCase):
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key="sesame", max_retries=0)
    greedy: dict[str, Any] = {"model": "smol", "temperature": 0, "max_completion_tokens": 48}

    def chat(self, messages: list[Any] = QUESTION, **more: Any) -> Any:
        return self.client.chat.completions.create(messages=messages, **{**self.greedy, **more})

    def test_chat_whole_and_streamed(self) -> None:
        whole = self.chat()
        type(whole).model_validate(whole.to_dict())
        self.assertIn("Paris", whole.choices[0].message.content)
        self.assertEqual(whole.choices[0].finish_reason, "stop")
        *chunks, last = self.chat(stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        self.assertEqual(text, whole.choices[0].message.content)
        self.assertEqual(last.usage.total_tokens, whole.usage.total_tokens)

    def test_logprobs(self) -> None:
        choice = self.chat(logprobs=True, top_logprobs=3, max_completion_tokens=4).choices[0]
        entries = choice.logprobs.content
        self.assertEqual(b"".join(bytes(x.bytes) for x in entries).decode(), choice.message.content)
        for entry in entries:
            best = entry.top_logprobs[0]
            self.assertEqual((best.token, best.logprob), (entry.token, entry.logprob))
            self.assertTrue(0.5 < sum(math.exp(x.logprob) for x in entry.top_logprobs) <= 1.0001)

    def test_completions_and_models(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["smol"])
        reply = self.client.completions.create(
            model="smol", prompt="1, 2, 3,", temperature=0, stop=[" 6"]
        )
        self.assertEqual(reply.choices[0].text, " 4, 5,")

    def test_forced_tool_call_round_trip(self) -> None:
        tools: Any = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        forced: Any = {"type": "function", "function": {"name": "weather"}}
        choice = self.chat(WEATHER, tools=tools, tool_choice=forced).choices[0]
        (call,) = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "weather"))
        self.assertEqual(json.loads(call.function.arguments), {"city": "Paris"})

        chunks = self.chat(WEATHER, tools=tools, tool_choice=forced, stream=True)
        parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
        self.assertGreater(len(parts), 2)
        self.assertEqual("".join(x.function.arguments for x in parts), call.function.arguments)

        result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
        answer = self.chat([*WEATHER, choice.message, result], tools=tools, tool_choice="none")
        self.assertIn("23", answer.choices[0].message.content)

    def test_json_schema(self) -> None:
        reply = self.client.chat.completions.parse(
            messages=QUESTION, response_format=Capital, **self.greedy
        )
        self.assertEqual(reply.choices[0].message.parsed.city, "Paris")

    def test_json_schema_in_a_response(self) -> None:
        reply = self.client.responses.parse(
            model="smol", input=QUESTION, text_format=Capital, temperature=0, max_output_tokens=48
        )
        self.assertEqual(reply.output_parsed.city, "Paris")

    def test_exceptions(self) -> None:
        def saying(content: Any) -> list[Any]:
            return [{"role": "user", "content": content}]

        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.NotFoundError):
            self.chat(model="other")
        with self.assertRaises(openai.BadRequestError):
            self.chat(saying([{"type": "image_url", "image_url": {"url": "data:,"}}]))
        with self.assertRaises(openai.BadRequestError) as long:
            self.chat(saying("fog " * 2000), stream=True)
        self.assertEqual(long.exception.code, "context_length_exceeded")
        with self.assertRaises(openai.APIStatusError) as large:
            self.chat(saying("fog " * 17000))
        self.assertEqual(large.exception.status_code, 413)


class Anthropic(unittest.TestCase):
    client = anthropic.Anthropic(base_url=URL, api_key="sesame", max_retries=0)
    greedy: dict[str, Any] = {"model": "smol", "max_tokens": 48, "extra_body": {"temperature": 0}}

    def both(self, **request: Any) -> list[Any]:
        whole = self.client.messages.create(**self.greedy, **request)
        type(whole).model_validate(whole.to_dict())
        with self.client.messages.stream(**self.greedy, **request) as stream:
            return [whole, stream.get_final_message()]

    def test_chat_whole_and_streamed(self) -> None:
        count = self.client.messages.count_tokens(model="smol", messages=QUESTION).input_tokens
        for message in self.both(messages=QUESTION):
            self.assertIn("Paris", message.content[0].text)
            self.assertEqual(message.stop_reason, "end_turn")
            usage = message.usage
            self.assertEqual(usage.input_tokens + usage.cache_read_input_tokens, count)

    def test_a_begun_message_is_continued(self) -> None:
        begun = {"role": "assistant", "content": "The capital of France is"}
        message = self.client.messages.create(messages=[*QUESTION, begun], **self.greedy)
        self.assertTrue(message.content[0].text.startswith(" Paris"), message)

    def test_tool_round_trip(self) -> None:
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        forced = {"type": "tool", "name": "weather"}
        for message in self.both(messages=WEATHER, tools=tools, tool_choice=forced):
            (call,) = message.content
            self.assertEqual((call.name, call.input), ("weather", {"city": "Paris"}))
            self.assertEqual(message.stop_reason, "tool_use")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        answer = self.client.messages.create(
            messages=WEATHER + turns, tools=tools, tool_choice={"type": "none"}, **self.greedy
        )
        self.assertIn("23", answer.content[0].text)

    def test_exceptions(self) -> None:
        with self.assertRaises(anthropic.AuthenticationError):
            self.client.with_options(api_key="wrong").messages.create(
                messages=QUESTION, **self.greedy
            )
        with self.assertRaises(anthropic.BadRequestError):
            self.client.messages.create(messages=[], **self.greedy)


class Scripted(unittest.TestCase):
    """The model of scripted.rs, which calls its tool again and again until it has the result."""

    client = OpenAI.client
    name = "sky__weather"
    function: Any = {"type": "function", "name": name, "parameters": SCHEMA}

    def loop(self, step: Callable[[list[Any], bool], str | None]) -> None:
        """Runs an agent's loop. `step` answers the calls in a reply, or else returns its text."""
        for streams in False, True:
            history = list(WEATHER)
            replies = [step(history, streams) for _ in range(2)]
            self.assertEqual(replies, [None, "It is warm in Paris."])

    def run_tool(self, name: str, arguments: Any) -> str:
        self.assertEqual((name, arguments), (self.name, {"city": "Paris"}))
        return FORECAST

    def respond(self, streams: bool, **request: Any) -> Any:
        """Returns a response, and checks it and its events against the client's types."""
        if not streams:
            response = self.client.responses.create(model="m", **request)
            return type(response).model_validate(response.to_dict())
        for event in self.client.responses.create(model="m", stream=True, **request):
            type(event).model_validate(event.to_dict())
        with self.client.responses.stream(model="m", **request) as stream:
            return stream.get_final_response()

    def test_chat_completions(self) -> None:
        tools = [{"type": "function", "function": {"name": self.name, "parameters": SCHEMA}}]

        def step(history: list[Any], streams: bool) -> str | None:
            request: Any = {"model": "m", "messages": history, "tools": tools}
            if streams:
                with self.client.chat.completions.stream(**request) as stream:
                    choice = stream.get_final_completion().choices[0]
            else:
                choice = self.client.chat.completions.create(**request).choices[0]
            history.append(choice.message)
            for call in choice.message.tool_calls or []:
                result = self.run_tool(call.function.name, json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})
            return None if choice.finish_reason == "tool_calls" else choice.message.content

        self.loop(step)

    def test_messages(self) -> None:
        tools = [{"name": self.name, "input_schema": SCHEMA}]

        def step(history: list[Any], streams: bool) -> str | None:
            request: Any = {"model": "m", "messages": history, "tools": tools, "max_tokens": 99}
            if streams:
                with Anthropic.client.messages.stream(**request) as stream:
                    message = stream.get_final_message()
            else:
                message = Anthropic.client.messages.create(**request)
            if message.stop_reason != "tool_use":
                return message.content[0].text
            call = message.content[-1]
            content = self.run_tool(call.name, call.input)
            result = {"type": "tool_result", "tool_use_id": call.id, "content": content}
            history.append({"role": "assistant", "content": message.content})
            history.append({"role": "user", "content": [result]})
            return None

        self.loop(step)

    def test_responses(self) -> None:
        def step(history: list[Any], streams: bool) -> str | None:
            response = self.respond(streams, input=history, tools=[self.function], store=False)
            history.extend(response.output)
            call = response.output[-1]
            if call.type != "function_call":
                return response.output_text
            output = self.run_tool(call.name, json.loads(call.arguments))
            history.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": output}
            )
            return None

        self.loop(step)

    def test_a_custom_tool_with_stored_responses(self) -> None:
        tools = [{"type": "custom", "name": self.name}]
        first = self.respond(True, input=WEATHER, tools=tools)
        call = first.output[-1]
        self.assertEqual((call.type, call.input), ("custom_tool_call", "Paris"))
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": FORECAST}
        second = self.respond(False, input=[result], tools=tools, previous_response_id=first.id)
        self.assertEqual(second.output_text, "It is warm in Paris.")

        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").responses.retrieve(second.id)
        self.assertEqual(self.client.responses.retrieve(second.id).to_dict(), second.to_dict())
        self.client.responses.delete(second.id)
        with self.assertRaises(openai.NotFoundError):
            self.client.responses.retrieve(second.id)

    def test_responses_that_do_not_complete(self) -> None:
        cut = self.respond(False, input=WEATHER, max_output_tokens=1)
        self.assertEqual((cut.status, cut.output_text), ("incomplete", "It is warm "))
        with self.assertRaises(openai.APIError) as long:
            list(self.client.responses.create(model="m", input="fog " * 2000, stream=True))
        self.assertEqual(long.exception.code, "context_length_exceeded")


if __name__ == "__main__":
    unittest.main()
