"""The web page in Chromium, against the servers that page.rs starts.

The model at STRATA_URL needs a key, and answers with reply.txt. The one at STRATA_EXPERTS_URL has
an expert cache, and the one at STRATA_VISION_URL takes images. If STRATA_TEST_SCREENSHOTS names a
folder, screenshots are saved there.
"""

import json
import os
import re
import unittest
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, expect, sync_playwright

URL = os.environ["STRATA_URL"]
EXPERTS_URL = os.environ["STRATA_EXPERTS_URL"]
VISION_URL = os.environ["STRATA_VISION_URL"]
FOLDER = Path(__file__).parent
SCRIPT = (FOLDER / "reply.txt").read_text(encoding="utf-8")
ANSWER = SCRIPT.split("</think>")[1].strip()
CODE = SCRIPT.split("```python\n")[1].split("\n```")[0]
QUESTION = "How do I compute Fibonacci numbers?"
PATIENCE_MS = 60_000

DESKTOP = {"viewport": {"width": 1360, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# Gives the HTML of some Markdown, without the frames of code and the attributes for looks.
RENDER = """async (text) => {
  const { renderMarkdown } = await import("./page/scripts/markdown.js");
  const root = document.createElement("div");
  root.append(...renderMarkdown(text));
  root.querySelectorAll("figure").forEach((figure) => figure.replaceWith(figure.lastChild));
  return root.innerHTML.replace(/ (class|title|target|rel)="[^"]*"/g, "");
}"""


class WebPage(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        expect.set_options(timeout=PATIENCE_MS)
        playwright = cls.enterClassContext(sync_playwright())
        chromium = os.environ["STRATA_TEST_CHROMIUM"]
        cls.browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)

    def visit(self, url: str = URL, screen: dict[str, Any] = DESKTOP) -> None:
        """Opens the page in a new profile, and watches for faults until the test ends."""
        permissions = ["clipboard-read", "clipboard-write"]
        context = self.browser.new_context(permissions=permissions, **screen)
        self.addCleanup(context.close)
        context.set_default_timeout(PATIENCE_MS)
        self.page = context.new_page()
        self.requests: list[Any] = []
        faults: list[str] = []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: faults.append(str(error)))
        self.page.on("console", lambda message: faults.append(message.text))
        self.addCleanup(self.check_clean, url, faults)
        self.page.goto(url)
        self.prompt = self.page.get_by_role("textbox", name="Message")
        self.reply = self.page.get_by_role("article", name="Reply").last

    def check_clean(self, url: str, faults: list[str]) -> None:
        # The browser logs each refused request. Anything else, such as a broken policy, is a fault.
        self.assertEqual([x for x in faults if not x.startswith("Failed to load resource")], [])
        own = re.compile(rf"{re.escape(url)}/(page/.*|v1/.*|stats)?$")
        self.assertEqual([x.url for x in self.requests if not own.match(x.url)], [])

    def give_key(self, key: str = "sesame") -> None:
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def log_in(self, screen: dict[str, Any] = DESKTOP) -> None:
        self.visit(screen=screen)
        self.give_key()
        expect(self.page.get_by_label("Model", exact=True)).to_have_value("first")

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def card(self, name: str) -> Locator:
        return self.page.get_by_role("region", name=name, exact=True)

    def send(self, text: str) -> None:
        self.prompt.fill(text)
        self.button("Send").click()

    def ask(self, text: str = QUESTION) -> None:
        self.send(text)
        expect(self.button("Regenerate")).to_be_visible()

    def last_chat(self) -> Any:
        return [x.post_data_json for x in self.requests if x.method == "POST"][-1]

    def clipboard(self) -> str:
        return self.page.evaluate("navigator.clipboard.readText()")

    def screenshot(self, name: str) -> None:
        if folder := os.environ.get("STRATA_TEST_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder) / f"{name}.png")

    def test_the_key_is_asked_for_until_it_is_right(self) -> None:
        self.visit()
        self.give_key("wrong")
        expect(self.page.get_by_text("The server refused that key.")).to_be_visible()
        self.screenshot("key")
        self.give_key()
        expect(self.page.locator("#model option")).to_have_text(["first", "second"])
        self.page.reload()
        expect(self.page.locator("#model option")).to_have_count(2)
        self.screenshot("welcome")
        self.assertNotIn("sesame", self.page.evaluate("JSON.stringify(localStorage)"))
        self.button("Forget key").click()
        self.page.reload()
        expect(self.page.get_by_role("dialog")).to_be_visible()

    def test_a_reply_is_markdown_and_never_html(self) -> None:
        self.log_in()
        self.ask()
        answer = self.reply.locator(".answer")
        expect(answer.get_by_role("heading")).to_have_text("Fibonacci numbers")
        expect(answer.locator("ol ul li")).to_have_count(2)
        expect(answer.get_by_role("cell", name="πενήντα πέντε")).to_be_visible()
        expect(answer).to_contain_text('<script>document.title = "ran"</script>')
        expect(answer.locator("script, img, b")).to_have_count(0)
        expect(self.page).to_have_title("strata-graph")
        links = answer.get_by_role("link").evaluate_all("(links) => links.map((x) => x.href)")
        self.assertEqual(links, ["https://example.com/fib", "https://example.com/named.png"])

        thought = self.reply.get_by_text("A loop will do.")
        expect(thought).to_be_hidden()
        self.reply.get_by_text("Reasoning").click()
        expect(thought).to_be_visible()
        expect(self.card("Speed")).to_contain_text(re.compile(r"\ddecode tokens/s"))
        self.screenshot("desktop")

        self.button("Copy code").click()
        expect(self.button("Copy code")).to_have_text("Copied")
        self.assertEqual(self.clipboard(), CODE)
        # A phone that reaches the server over plain HTTP has to copy without this call.
        self.page.evaluate("navigator.clipboard.writeText = undefined")
        self.button("Copy reply").click()
        self.assertEqual(self.clipboard().strip(), ANSWER)

    def test_the_corners_of_markdown(self) -> None:
        self.visit(EXPERTS_URL)
        for text, html in json.loads((FOLDER / "markdown.json").read_text()):
            with self.subTest(text):
                self.assertEqual(self.page.evaluate(RENDER, text), html)
        # A model in a loop may nest without end.
        for unit in ["> ", "- a\n  ", "1. ", "*a ", "[", "`a`` "]:
            self.assertIn("end", self.page.evaluate(RENDER, unit * 5000 + "end"))

    def test_stopping_frees_the_server_and_keeps_the_text(self) -> None:
        self.log_in()
        self.prompt.focus()
        self.page.keyboard.type("Never stop\n")
        expect(self.reply).to_contain_text("and on and on")
        expect(self.page.locator("#activity")).to_have_text("1 running")
        self.page.keyboard.press("Escape")
        expect(self.reply).to_contain_text("first · stopped")
        expect(self.reply).to_contain_text("and on and on")
        expect(self.page.locator("#activity")).to_have_text("idle")
        expect(self.card("What limits the speed")).to_contain_text("Decoding")

        self.page.get_by_label("Model", exact=True).select_option("second")
        self.button("Regenerate").click()
        expect(self.reply).to_contain_text("and on and on")
        self.button("Stop").click()
        expect(self.reply).to_contain_text("second · stopped")
        self.assertEqual(self.last_chat()["model"], "second")
        self.assertEqual(self.last_chat()["messages"], [{"role": "user", "content": "Never stop"}])
        expect(self.page.get_by_role("article")).to_have_count(2)

    def test_conversations_are_saved_and_deleted(self) -> None:
        self.log_in()
        self.ask()
        self.button("New chat").click()
        expect(self.page.get_by_role("article")).to_have_count(0)
        self.ask("Another")
        self.page.evaluate("localStorage['strata.conversation.1.damaged'] = '{'")
        self.page.reload()
        titles = self.page.get_by_role("navigation").get_by_role("link")
        expect(titles).to_have_text(["Another", QUESTION])
        titles.last.click()
        expect(self.page.get_by_role("article", name="You")).to_have_text(QUESTION)
        self.ask("Why?")
        sent = [message["content"].strip() for message in self.last_chat()["messages"]]
        self.assertEqual(sent, [QUESTION, ANSWER, "Why?"])

        self.page.on("dialog", lambda dialog: dialog.accept())
        self.button(f"Delete {QUESTION}").click()
        expect(self.page.get_by_role("article")).to_have_count(0)
        self.page.reload()
        expect(titles).to_have_text(["Another"])

    def test_a_refused_message_goes_back_to_the_box(self) -> None:
        self.visit(EXPERTS_URL)
        self.send("word " * 600)
        expect(self.page.locator("#notice")).to_contain_text("512")
        expect(self.prompt).to_have_value("word " * 600)
        expect(self.page.get_by_role("article")).to_have_count(0)
        expect(self.page.get_by_role("navigation").get_by_role("link")).to_have_count(0)

        chunk = json.dumps({"choices": [{"delta": {"content": "Half"}}]})
        self.page.route("**/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
        self.ask("Short")
        self.assertEqual(self.last_chat()["messages"], [{"role": "user", "content": "Short"}])
        expect(self.reply.locator(".error")).to_contain_text("The connection was lost")
        expect(self.reply.locator(".answer")).to_have_text("Half")

    def test_a_reply_outlasts_a_regeneration_that_yields_nothing(self) -> None:
        self.log_in()
        self.ask()
        heading = self.reply.get_by_role("heading")
        failure = {"error": {"message": "It broke."}}
        self.page.route("**/completions", lambda route: route.fulfill(status=500, json=failure))
        self.button("Regenerate").click()
        expect(self.page.locator("#notice")).to_have_text("It broke.")
        expect(heading).to_have_text("Fibonacci numbers")

        # This request is never answered.
        self.page.route("**/completions", lambda route: None)
        for leave in [self.button("Stop").click, self.page.reload]:
            self.button("Regenerate").click()
            expect(heading).to_have_count(0)
            leave()
            expect(heading).to_have_text("Fibonacci numbers")

    def test_the_picker_leaves_out_encoders_and_marks_failures(self) -> None:
        self.visit(EXPERTS_URL)
        models = [
            {"id": "encoder", "generates_text": False, "status": "loaded"},
            {"id": "torn", "generates_text": True, "status": "failed"},
            {"id": "sound", "generates_text": True, "status": "unloaded"},
        ]
        self.page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
        self.page.reload()
        expect(self.page.locator("#model option")).to_have_text(["torn (failed to load)", "sound"])
        expect(self.page.locator("#model")).to_have_value("sound")

    def test_the_monitor_shows_the_work_of_other_clients(self) -> None:
        self.visit(EXPERTS_URL, {**DESKTOP, "color_scheme": "dark"})
        request = {"prompt": "Hello", "max_tokens": 32, "ignore_eos": True}
        self.assertTrue(self.page.request.post(f"{EXPERTS_URL}/v1/completions", data=request).ok)
        experts = self.page.request.get(f"{EXPERTS_URL}/stats").json()["models"][0]["experts"]
        rate = experts["hits"] / (experts["hits"] + experts["over_bus"] + experts["on_cpu"])
        expect(self.card("Expert cache")).to_contain_text(f"{int(100 * rate + 0.5)}%hits")
        expect(self.card("Memory")).to_contain_text("of 16 pages")
        self.screenshot("experts")

    def test_images_are_attached_sent_and_kept(self) -> None:
        self.visit(VISION_URL)
        pictures = [FOLDER / f"../../../fixtures/vision/{x}" for x in ["wide.png", "photo.jpg"]]
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach images").click()
        chooser.value.set_files([*pictures, FOLDER / "reply.txt"])
        expect(self.page.get_by_role("alert")).to_contain_text("reply.txt was not attached")
        self.screenshot("attachments")
        self.button("Remove image 1").click()
        self.ask("What is this?")
        image, text = self.last_chat()["messages"][0]["content"]
        self.assertRegex(image["image_url"]["url"], "^data:image/jpeg;base64,")
        self.assertEqual(text["text"], "What is this?")
        expect(self.reply).to_contain_text("tokens")
        self.page.reload()
        expect(self.page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 37)

    def test_a_phone_in_the_dark(self) -> None:
        self.log_in({**PHONE, "color_scheme": "dark"})
        self.ask()
        overflow = "(node) => node.scrollWidth - node.clientWidth"
        for part in ["html", "main", "#transcript"]:
            self.assertEqual(self.page.locator(part).evaluate(overflow), 0, part)
        self.screenshot("phone")

        self.button("Monitor").tap()
        expect(self.card("Speed")).to_contain_text(re.compile(r"\ddecode tokens/s"))
        self.screenshot("phone-monitor")
        self.page.keyboard.press("Escape")
        expect(self.button("Monitor")).to_be_focused()

        self.button("Conversations").tap()
        self.assertLess(self.brightness(), 64)
        self.page.get_by_label("Theme").select_option("light")
        self.assertGreater(self.brightness(), 192)
        self.screenshot("phone-conversations")
        self.button("New chat").tap()
        expect(self.page.get_by_role("navigation")).to_be_hidden()

    def brightness(self) -> int:
        colour = self.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return max(map(int, re.findall(r"\d+", colour)))


if __name__ == "__main__":
    unittest.main()
