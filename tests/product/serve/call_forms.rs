//! Forms of tool call that are worked out from the template, against what transformers renders.

use std::fs;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use strata_models::{
    Chat, ChatFormat, ChatPrompt, ReplyConstraints, ReplyParser, ReplyPart, Tokenizer, ToolChoice,
};

use super::dialects::serve;
use super::http::*;
use crate::support::*;

/// A template, with a vocabulary of single bytes and some control tokens.
struct Form {
    format: ChatFormat,
    tokenizer: Tokenizer,
    tools: Vec<Value>,
}

fn read_json(path: &Path) -> Value {
    data_of(&fs::read_to_string(path).unwrap())
}

fn list(value: &Value) -> Vec<Value> {
    value.as_array().unwrap().clone()
}

impl Form {
    fn new(source: &str, markers: &[Value], tools: &Value) -> Self {
        let copy = copy_of("qwen3");
        let write = |name: &str, text: &str| fs::write(copy.path().join(name), text).unwrap();
        let mut file = read_json(&fixture("dialects/tokenizer.json"));
        file["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64() < Some(256));
        file["model"]["merges"] = json!([]);
        let ends = ["<|im_end|>".into(), "<|endoftext|>".into()];
        let model = file["added_tokens"][0].clone();
        let token = |(id, name)| with(&model, json!({"id": id, "content": name}));
        file["added_tokens"] = (256..).zip(ends.iter().chain(markers)).map(token).collect();
        write("tokenizer.json", &file.to_string());
        let named = json!({"eos_token": ends[0], "bos_token": ends[1]});
        write("tokenizer_config.json", &named.to_string());
        write("chat_template.jinja", source);
        let checkpoint = checkpoint(copy.path());
        let tokenizer = checkpoint.tokenizer().unwrap().clone();
        let format = ChatFormat::new(checkpoint.chat_template().unwrap(), &tokenizer);
        Self { format, tokenizer, tools: list(tools) }
    }

    fn of(source: &str) -> Self {
        let cases = read_json(&fixture("call_forms/cases.json"));
        Self::new(source, &[], &cases["tools"])
    }

    fn prompt(&self, messages: &Value, variables: Value) -> ChatPrompt {
        let variables = variables.as_object().unwrap().clone();
        let tools = self.tools.clone();
        let chat = Chat { messages: list(messages), tools, variables, ..Chat::default() };
        self.format.prompt(chat).unwrap()
    }

    fn text(&self, ids: &[u32]) -> String {
        let bytes = ids.iter().flat_map(|&id| self.tokenizer.token_bytes(id));
        String::from_utf8(bytes.copied().collect()).unwrap()
    }

    /// Returns whether the grammar allows these tokens, and the end of the reply after them.
    fn allows(&self, prompt: &ChatPrompt, choice: ToolChoice, ids: &[u32]) -> bool {
        let word = |id: u32| match self.tokenizer.token_bytes(id) {
            [TokTrie::SPECIAL_TOKEN_MARKER] => Vec::new(),
            bytes if id != 256 && self.format.reads_as_text(id) => bytes.to_vec(),
            bytes => [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
        };
        let size = self.tokenizer.vocab_size() as u32;
        let trie = TokTrie::from(&TokRxInfo::new(size, 256), &Vec::from_iter((0..size).map(word)));
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new(&tokens, Default::default(), &[]).unwrap();
        let constraints = ReplyConstraints { choice, ..ReplyConstraints::default() };
        let grammar = TopLevelGrammar::from_lark(prompt.grammar(&constraints).unwrap().unwrap());
        let mut matcher = Matcher::new(Ok(factory.quiet().create_parser(grammar).unwrap()));
        matcher.consume_tokens(ids).is_ok() && matcher.is_accepting().unwrap()
    }
}

/// Returns a reply's reasoning, its text, and its calls with their arguments as text.
fn parse(mut parser: ReplyParser, ids: &[u32], is_cut: bool) -> (String, String, Vec<[String; 2]>) {
    let mut parts = Vec::from_iter(ids.iter().flat_map(|&id| parser.push(id)));
    parts.extend(if is_cut { parser.finish_cut() } else { parser.finish() });
    let (mut reasoning, mut text, mut calls) = <(String, String, Vec<_>)>::default();
    for part in parts {
        match part {
            ReplyPart::Reasoning(more) => reasoning += &more,
            ReplyPart::Text(more) => text += &more,
            ReplyPart::Call(name) => calls.push([name, String::new()]),
            ReplyPart::Arguments(more) => calls.last_mut().unwrap()[1] += &more,
        }
    }
    (reasoning, text, calls)
}

fn as_json(calls: &[[String; 2]]) -> Value {
    calls.iter().map(|[name, arguments]| json!([name, data_of(arguments)])).collect()
}

fn check_template(path: &Path, expected: &Value, cases: &Value) {
    let source = fs::read_to_string(path).unwrap();
    let mut form = Form::new(&source, &list(&expected["markers"]), &cases["tools"]);
    let is_harmony = source.contains("<|channel|>");
    let spelt = Form::new(&source, &[], &cases["tools"]);
    let prompts = list(&cases["chats"]).into_iter().map(|chat| form.prompt(&chat, json!({})));
    let prompts: Value = prompts.map(|prompt| form.text(&prompt.tokens)).collect();
    form.tools.iter_mut().for_each(|tool| tool["function"]["strict"] = true.into());

    let replies = list(&expected["replies"]);
    assert!(replies.iter().any(|case| case["calls"] != json!([])), "no reply has a call");
    for (index, case) in replies.iter().enumerate() {
        let reply = case["reply"].as_str().unwrap();
        // The markers are control tokens, or else plain bytes that a cut may part.
        for (form, is_spelt) in [(&form, false), (&spelt, true)] {
            if is_spelt && is_harmony {
                continue;
            }
            let prompt =
                form.prompt(&cases["chats"][0], json!({"enable_thinking": case["thinks"]}));
            let ids = form.tokenizer.encode(reply).unwrap();
            let whole = parse(prompt.parser(), &ids, false);
            let found = json!([whole.0, whole.1, as_json(&whole.2)]);
            assert_eq!(found, json!([case["reasoning"], case["text"], case["calls"]]), "{reply}");
            for cut in (0..ids.len()).filter(|_| index == 0 && (is_spelt || is_harmony)) {
                let (_, _, calls) = parse(prompt.parser(), &ids[..cut], true);
                assert!(calls.len() <= whole.2.len(), "{reply} cut at {cut}");
                for ([name, arguments], whole) in calls.iter().zip(&whole.2) {
                    let is_closed = serde_json::from_str::<Value>(arguments).is_ok();
                    let agrees = *name == whole[0] && (!is_closed || *arguments == whole[1]);
                    assert!(agrees, "{reply} cut at {cut} gives {name} {arguments}");
                }
            }
            if !is_spelt {
                assert_eq!(parse(prompt.constrained_parser(), &ids, false), whole, "{reply}");
            }
        }
    }
    assert_eq!(prompts, expected["prompts"]);
    for case in replies.iter().filter(|_| !is_harmony) {
        let prompt = form.prompt(&cases["chats"][0], json!({"enable_thinking": case["thinks"]}));
        check_grammar(&form, &prompt, case);
    }
}

/// Checks that the grammar allows the model's own reply, but not one that breaks the schema.
fn check_grammar(form: &Form, prompt: &ChatPrompt, case: &Value) {
    let reply = case["reply"].as_str().unwrap();
    // A grammar has no text after calls.
    let reply = reply.strip_suffix("Wait.").filter(|_| case["calls"] != json!([])).unwrap_or(reply);
    // A grammar has JSON where some templates have their own way with lists.
    let reply = reply.replace("['7']", r#"["7"]"#).replace(r#"[<|"|>7<|"|>]"#, r#"["7"]"#);
    let allows =
        |choice, reply: &str| form.allows(prompt, choice, &form.tokenizer.encode(reply).unwrap());
    assert!(allows(ToolChoice::Auto, &reply), "the strict grammar refuses {reply}");
    let is_calls_alone = !reply.contains("Wait.");
    assert_eq!(allows(ToolChoice::Required, &reply), is_calls_alone, "required: {reply}");
    if reply.contains("days") {
        assert!(!allows(ToolChoice::Auto, &reply.replace("days", "dais")), "strict: {reply}");
    }
}

/// `STRATA_TEST_CALL_FORMS` may name the cases of other templates than ours.
#[test]
fn each_template_gives_its_own_prompt_and_has_its_calls_read() {
    let other = std::env::var_os("STRATA_TEST_CALL_FORMS").map(PathBuf::from);
    let path = other.unwrap_or_else(|| fixture("call_forms/cases.json"));
    let cases = read_json(&path);
    let templates = cases["templates"].as_object().unwrap();
    let fails = |name: &&String| {
        let check = || check_template(&path.with_file_name(name), &templates[*name], &cases);
        catch_unwind(check).inspect_err(|_| println!("in {name}")).is_err()
    };
    let failed: Vec<_> = templates.keys().filter(fails).collect();
    assert!(failed.is_empty(), "{} of {} fail: {failed:#?}", failed.len(), templates.len());
}

fn source_of(name: &str) -> String {
    fs::read_to_string(fixture(&format!("call_forms/{name}.jinja"))).unwrap()
}

#[test]
fn slips_are_repaired_and_mere_mentions_stay_text() {
    let port = |port: &str| json!([["tide", {"port": port}]]);
    let unclosed = "<|start|><use tool=\"tide\"><with key=\"port\" as=\"text\">a</use><|end|>";
    let reopened = unclosed.replace("</use>", r#"</with><use tool="time"></use>"#);
    let nested = "<tool_call>tide<key>port</key><value>a</value>b</tool_call>c</value></tool_call>";
    for (name, reply, calls) in [
        ("named_json", "<|start|>tide<|constrain|>{'port': 'a\"b',}}", port("a\"b")),
        ("named_json", r#"{"name": "tide", "arguments": {"port": "a"}}"#, port("a")),
        (
            "numbered_json",
            r#"</muse><calls><call>tools.tide:0<|message|>{"port": "a<|end|>"#,
            port("a"),
        ),
        (
            "numbered_json",
            r#"<calls><call>tools.tide:0<|message|>{"port": "a"}</calls>"#,
            port("a"),
        ),
        (
            "object_list",
            r#"<|python_tag|>[{"args": {"port": "a"}, "tool_name": "tide"}"#,
            port("a"),
        ),
        ("pairs", nested, port("a</value>b</tool_call>c")),
        ("pairs", r#"<tool_call>{"name": "tide", "arguments": {"port": "a"}}"#, port("a")),
        ("typed_pairs", unclosed, port("a")),
        ("typed_pairs", &reopened, json!([["tide", {"port": "a"}], ["time", {}]])),
        ("python", r"<|python_tag|>[tide(port = 'it's\n\'a\'')]", port("it's\n'a'")),
        (
            "raw_quotes",
            r"<|start|>run:tide{port:<|constrain|>\n}<|constrain|><|end|>",
            port(r"\n}"),
        ),
        ("pairs", "Write <tool_call>tide to call it.", json!([])),
        ("python", "<|python_tag|>[1, 2]", json!([])),
        ("addressed", "for tide tables, ask", json!([])),
    ] {
        let form = Form::of(&source_of(name));
        let prompt = form.prompt(&json!([{"role": "user", "content": "When?"}]), json!({}));
        let (_, text, found) =
            parse(prompt.parser(), &form.tokenizer.encode(reply).unwrap(), false);
        assert_eq!(as_json(&found), calls, "{reply}");
        assert_eq!(text, if found.is_empty() { reply } else { "" });
    }
}

#[test]
fn a_history_is_shown_in_the_model_s_own_form_if_that_is_certain() {
    let function = json!({"name": "tide", "arguments": r#"{"days": 2}"#});
    let messages = json!([
        {"role": "user", "content": "When?"},
        {"role": "assistant", "tool_calls": [{"id": "call_a_long_id", "function": function}]},
        {"role": "tool", "tool_call_id": "call_a_long_id", "content": "At noon."},
    ]);
    let refusal = "{% if 'hours' in tools | tojson %}{{ raise_exception('No') }}{% endif %}";
    let fallback = "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"days\": 2}}";
    for (source, expected) in [
        (source_of("named_json"), r#"<|start|>tide[ID]call00000<|constrain|>{"days": 2}"#),
        // This one never lists the tools.
        (source_of("python").replace("if tools", "if false"), r#"[NAME(KEY="VALUE")]<|end|>"#),
        // This one refuses the tools of this request.
        (refusal.to_owned() + &source_of("python"), fallback),
        // In these, nothing ends a value, and nothing opens a call.
        (source_of("pairs").replace("</value>", ""), fallback),
        (source_of("named_json").replace("<|start|>", ""), fallback),
    ] {
        let form = Form::of(&source);
        let prompt = form.text(&form.prompt(&messages, json!({})).tokens);
        assert!(prompt.contains(expected), "{prompt}");
    }
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent() {
    // The model would write this letter for ever.
    let letter = checkpoint(fixture("qwen3")).tokenizer().unwrap().token_id("a").unwrap();
    let endless = json!({"logit_bias": {letter.to_string(): 100}, "temperature": 0});
    let request = with(&question("When?", 40), endless);
    let required = json!({"tools": [{"function": {"name": "t"}}], "max_tokens": 200,
        "tool_choice": "required", "parallel_tool_calls": false});
    for template in ["xml", "../call_forms/numbered_json", "harmony"] {
        let (client, _, _server) = serve(template);
        let ask = |more| client.post(CHAT, &with(&request, more)).json(200)["choices"][0].take();
        let choice = ask(with(&required, json!({"thinking_budget_tokens": 5})));
        assert_eq!(choice["message"]["reasoning_content"], "aaaaa", "{choice}");
        assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
        if template == "harmony" {
            continue;
        }
        for (field, len) in [
            (json!({"thinking_token_budget": 0}), 0),
            (json!({"reasoning": {"max_tokens": 7}}), 7),
            (json!({"thinking_budget_tokens": -1}), 40),
        ] {
            let message = &ask(field)["message"];
            assert_eq!(message["reasoning_content"].as_str().unwrap_or(""), "a".repeat(len));
            assert_eq!(message["content"] == "", len == 40, "{message}");
        }
        let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 3}});
        let reply = client.post(MESSAGES, &with(&request, thinking)).json(200);
        assert_eq!(
            [&reply["content"][0]["thinking"], &reply["content"][1]["type"]],
            ["aaa", "text"]
        );
        let refusal = client.post(CHAT, &with(&request, json!({"reasoning": {"max_tokens": 1.5}})));
        assert_eq!(refusal.json(400)["error"]["param"], "reasoning.max_tokens");
    }
}
