//! Tool calls as models really write them.

use fastrand::Rng;
use serde_json::{Value, json};
use strata_models::{ChatPrompt, ReplyParser, ReplyPart};

use crate::replies::{chat_prompt, parse, parse_until, spelt, tokenizer};

const HARMONY_HEADER: &str = "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>";

/// Returns the reasoning, the text and the calls. The arguments of each must be a JSON object.
#[track_caller]
fn summary(parts: &[ReplyPart], reply: &str) -> (String, String, Value) {
    let mut reasoning = String::new();
    let mut text = String::new();
    let mut calls = Vec::new();
    let mut parts = parts.iter();
    while let Some(part) = parts.next() {
        match part {
            ReplyPart::Reasoning(more) => reasoning += more,
            ReplyPart::Text(more) => text += more,
            ReplyPart::Call(name) => {
                let Some(ReplyPart::Arguments(json)) = parts.next() else { panic!("{reply:?}") };
                let arguments = serde_json::from_str(json).map(Value::Object);
                let arguments = arguments.unwrap_or_else(|_| panic!("{json} from {reply:?}"));
                calls.push(if name == "tide" { arguments } else { json!([name, arguments]) });
            }
            ReplyPart::Arguments(_) => panic!("arguments of no call in {reply:?}"),
        }
    }
    (reasoning, text, calls.into())
}

/// Reads a reply in the tokenizer's own tokens, and with its text a byte at a time.
#[track_caller]
fn read(chat_prompt: &ChatPrompt, reply: &str) -> (String, String, Value) {
    let ids = tokenizer().encode(reply).unwrap();
    let bytes = ids.iter().flat_map(|&id| match tokenizer().token_bytes(id) {
        // To Harmony, a special token is not the text that it spells.
        _ if tokenizer().is_special(id) && reply.contains("<|") => vec![id],
        [b'<', b'|', ..] => vec![id],
        bytes => spelt(bytes),
    });
    let parts = parse(chat_prompt.parser(), &ids);
    assert_eq!(parts, parse(chat_prompt.parser(), &Vec::from_iter(bytes)), "{reply:?}");
    summary(&parts, reply)
}

#[track_caller]
fn assert_reads(chat_prompt: &ChatPrompt, reply: &str, reasoning: &str, text: &str, calls: Value) {
    assert_eq!(read(chat_prompt, reply), (reasoning.into(), text.into(), calls), "{reply:?}");
}

fn xml(parameters: &str) -> String {
    format!("<tool_call>\n<function=tide>\n{parameters}</function>\n</tool_call>")
}

fn parameter(key: &str, value: &str) -> String {
    format!("<parameter={key}>\n{value}\n</parameter>\n")
}

/// Returns each prompt whose calls have JSON arguments, with what goes before and after them.
fn json_forms() -> [(ChatPrompt, &'static str, &'static str); 4] {
    [
        (
            chat_prompt("json"),
            "<tool_call>\n{\"name\": \"tide\", \"arguments\": ",
            "}\n</tool_call>",
        ),
        (chat_prompt("llama3"), r#"{"name": "tide", "parameters": "#, "}"),
        (chat_prompt("harmony"), HARMONY_HEADER, "<|call|>"),
        (chat_prompt("xml"), "</think><function=tide>", "</function>"),
    ]
}

#[test]
fn malformed_json_arguments_are_repaired_in_every_form() {
    let both = json!({"port": "Oban", "days": 2});
    let port = |text: &str| json!({"port": text, "days": 2});
    let cases = [
        (r#"{"port": "Oban", "days": 2,}"#, both.clone()),
        (r#"{"port": "Oban" "days": 2}"#, both.clone()),
        (r#"{'port': 'Oban', 'days': 2}"#, both.clone()),
        (r#"{port: "Oban", days: 2}"#, both.clone()),
        (r#"{"port": Oban, "days" = 2}"#, both.clone()),
        (r#"{{"port": "Oban",, "days": 2}}"#, both.clone()),
        (r#"{"port": "Oban", "days": 2}}"#, both.clone()),
        (r#"{"port": "Oban", "days": 2"#, both.clone()),
        ("{\"port\": \"Oban\", // west\n \"days\": 2 /* or 3 */}", both),
        ("{\"port\": \"a\n\tb\u{1}\", \"days\": 2}", port("a\n\tb\u{1}")),
        (r#"{"port": "\d+\.C:\users \' \u00f8", "days": 2}"#, port(r"\d+\.C:\users ' ø")),
        (r#"{"port": "\ud83c\udf0a \ud83c", "days": 2}"#, port(r"🌊 \ud83c")),
        (r#"{"port": "say "hi", then: go", "days": 2}"#, port(r#"say "hi", then: go"#)),
        (r#"{"port": "f("a", "b")", "days": 2}"#, port(r#"f("a", "b")"#)),
        (r#"{"port": "{"a": "b", "c": 1}", "days": 2}"#, port(r#"{"a": "b", "c": 1}"#)),
        (r#"{'port': 'it's "so"', 'days': 2}"#, port(r#"it's "so""#)),
        ("{\"port\": \"\"\"a \"b\"\nc\"\"\", \"days\": 2}", port("a \"b\"\nc")),
        (
            r#"{"exact": True, "note": None, "hours": (1, False,)}"#,
            json!({"exact": true, "note": null, "hours": [1, false]}),
        ),
        (r#"{"hours": [[1, 2}"#, json!({"hours": [[1, 2]]})),
        (r#"{"hours": [007, NaN], "note":}"#, json!({"hours": ["007", "NaN"], "note": null})),
    ];
    for (chat_prompt, before, after) in json_forms() {
        for (written, meant) in &cases {
            assert_reads(
                &chat_prompt,
                &format!("{before}{written}{after}"),
                "",
                "",
                json!([meant]),
            );
        }
        // The model ends its turn too early.
        for written in [r#"{"port": "Oban"#, r#"{"port": "Oban""#, r#"{"port": "Oban", "#] {
            assert_reads(
                &chat_prompt,
                &format!("{before}{written}"),
                "",
                "",
                json!([{"port": "Oban"}]),
            );
        }
    }
}

/// Checks pairs of the arguments that a model writes and those that it means, in every form.
#[track_caller]
fn assert_repairs(cases: &[(&str, Value)]) {
    for (chat_prompt, before, after) in json_forms() {
        for (written, meant) in cases {
            let reply = format!("{before}{written}{after}");
            assert_reads(&chat_prompt, &reply, "", "", json!([meant]));
        }
    }
}

#[test]
fn a_string_with_no_closing_quote_does_not_swallow_what_follows() {
    let path = |text: &str| json!({"path": text, "content": "x"});
    assert_repairs(&[
        (r#"{"path": "C:\dir\", "content": "x"}"#, path(r"C:\dir\")),
        (r#"{"path": "C:\temp\", "content": "x"}"#, path(r"C:\temp\")),
        (r#"{'path': 'C:\', 'content': 'x'}"#, path(r"C:\")),
        (r#"{"content": "x", "path": "C:\temp\"}"#, path(r"C:\temp\")),
        (r#"{"a": ["C:\temp\", "D:\"], "b": 1}"#, json!({"a": [r"C:\temp\", r"D:\"], "b": 1})),
        (r#"{"path":"a, "content":"x"}"#, path("a")),
        ("{\n \"path\": \"a, b,\n \"content\": \"x\"\n}", path("a, b")),
        (r#"{"path": "say \"hi\", "content": "x"}"#, path(r#"say "hi""#)),
        (r#"{"path": "main() {, "content": "x"}"#, path("main() {")),
        (r#"{"path: "a", "content: "x"}"#, path("a")),
        (r#"{"a": ["x, "y", "z], "b": 1}"#, json!({"a": ["x", "y", "z"], "b": 1})),
        (r#"{"a": [{"b": "x}, {"b": "y"}]}"#, json!({"a": [{"b": "x"}, {"b": "y"}]})),
        // These have their closing quotes.
        (r#"{"path": "so, "no": I left", "content": "x"}"#, path(r#"so, "no": I left"#)),
        (r#"{"path": "{a: 1, "b": 2}", "content": "x"}"#, path(r#"{a: 1, "b": 2}"#)),
        (r#"{"path": "a\", \"b\": \"c", "content": "x"}"#, path(r#"a", "b": "c"#)),
    ]);
}

#[test]
fn backslashes_are_literal_where_the_model_has_not_escaped_them() {
    for (written, meant) in [
        (r"C:\users\new\test.txt", r"C:\users\new\test.txt"),
        (r"C:\new\test\docs", r"C:\new\test\docs"),
        (r"C:\Program Files (x86)\new\n", r"C:\Program Files (x86)\new\n"),
        (r"my docs\new folder\sub", r"my docs\new folder\sub"),
        (r"\\server\share\new", r"\\server\share\new"),
        (r"\bword\b\s+", r"\bword\b\s+"),
        (r"\nabla f(x) = \frac{\alpha}{\theta}", r"\nabla f(x) = \frac{\alpha}{\theta}"),
        // These show that the model does write escapes.
        (r"\\d+\.txt", r"\d+\.txt"),
        (r"C:\\users\new\dir", r"C:\users\new\dir"),
        (r"import re\nx = re.compile('\d+')", "import re\nx = re.compile('\\d+')"),
        (r"if x:\n\tf('\d\b')\nend", "if x:\n\tf('\\d\\b')\nend"),
        (r"a\n\nopen('C:\new\dir')\nb", "a\n\nopen('C:\\new\\dir')\nb"),
        // This is valid JSON.
        (r"C:\new\test.txt", "C:\new\test.txt"),
    ] {
        assert_repairs(&[(&format!(r#"{{"a": "{written}"}}"#), json!({"a": meant}))]);
    }
    assert_repairs(&[(
        r#"{"a": "C:\new", "b": "x\ny", "c": "C:\dir", "d": "C:\temp"}"#,
        json!({"a": r"C:\new", "b": "x\ny", "c": r"C:\dir", "d": r"C:\temp"}),
    )]);
}

#[test]
fn a_value_without_quotes_keeps_its_commas_and_brackets() {
    for value in ["1,000", "hello, world", "Monday, at 10:30", "a, http://b", "${HOME}/a[0]"] {
        assert_repairs(&[
            (&format!(r#"{{"a": {value}}}"#), json!({"a": value})),
            (&format!(r#"{{"a": {value}, "b": 1}}"#), json!({"a": value, "b": 1})),
            (&format!("{{a: {value}, b: {value},}}"), json!({"a": value, "b": value})),
        ]);
    }
    assert_repairs(&[
        ("{a: [x, y, 1,200, 1,000,500]}", json!({"a": ["x", "y", 1, 200, "1,000,500"]})),
        ("{a: 1, first name: x}", json!({"a": 1, "first name": "x"})),
    ]);
}

#[test]
fn curly_quotes_may_stand_for_straight_ones() {
    let port = |text: &str| json!({"port": text, "note": "x"});
    assert_repairs(&[
        ("{“port”: “Oban”, “note”: “x”}", port("Oban")),
        ("{‘port’: ‘it’s’, ‘note’: ‘x’}", port("it’s")),
        ("{”port”: „a “b” c“, ”note”: ”x”}", port("a “b” c")),
        (r#"{"port": "Oban", “note”: “x"}"#, port("Oban")),
        (r#"{"port”: "Oban”, "note": "x”}"#, port("Oban")),
        (r#"{"port": "“a”, “b”: ”", "note": "x"}"#, port("“a”, “b”: ”")),
        (r#"{"port": "a”, “b”: “c", "note": "x"}"#, port("a”, “b”: “c")),
        ("{“hours”: [“a”, “b, c”]}", json!({"hours": ["a", "b, c"]})),
    ]);
    let reply = "<tool_call>{“name”: “tide”, “arguments”: {“days”: 2}}</tool_call>";
    assert_reads(&chat_prompt("json"), reply, "", "", json!([{"days": 2}]));
}

#[test]
fn text_on_both_sides_of_a_call_is_kept_apart() {
    let call = r#"<tool_call>{"name": "tide"}</tool_call>"#;
    for gap in ["", "\n", "\n\n"] {
        let reply = ["Hi", call, "mid", call, call, "end"].join(gap);
        assert_reads(&chat_prompt("json"), &reply, "", "Hi\nmid\nend", json!([{}, {}, {}]));
    }
    let reply = format!("<think>So.{call}And.{call}</think>");
    assert_reads(&chat_prompt("json"), &reply, "So.\nAnd.", "", json!([{}, {}]));
    let reply = format!("</think>Hi\n{}\nend", xml(&(parameter("days", "2") + "mid\n")));
    assert_reads(&chat_prompt("xml"), &reply, "", "Hi\nmid\nend", json!([{"days": 2}]));
}

#[test]
fn any_mix_of_slips_gives_the_arguments_that_were_meant() {
    let slips = [
        (r#""C:\dir\""#, r"C:\dir\"),
        (r#""C:\temp\""#, r"C:\temp\"),
        (r#""C:\users\new\test.txt""#, r"C:\users\new\test.txt"),
        (r#""no end"#, "no end"),
        (r#""a\nb \"c\"""#, "a\nb \"c\""),
        ("1,000", "1,000"),
        ("hello, world", "hello, world"),
        ("“a, b”", "a, b"),
        ("‘it’s’", "it’s"),
    ];
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let mut written = String::from("{");
        let mut meant = json!({"days": 2});
        for key in ["a", "b", "c"] {
            let (slip, value) = random.choice(slips).unwrap();
            let gap = random.choice(["", " ", "\n  "]).unwrap();
            written += &format!("\"{key}\": {slip},{gap}");
            meant[key] = value.into();
        }
        assert_repairs(&[(&(written + r#""days": 2}"#), meant)]);
    }
}

#[test]
fn mistakes_around_json_arguments_are_repaired() {
    let call = r#"{"name": "tide", "arguments": {"port": "Oban"}}"#;
    let arguments = json!({"port": "Oban"});
    for chat_prompt in [chat_prompt("json"), chat_prompt("llama3")] {
        for written in [
            r#"{"name": "tide", "arguments": "{'port': 'Oban',}"}"#,
            r#"{"name": "tide", "arguments": "{"port": "Oban"}"}"#,
            r#"{"name": "tide", "arguments": [{"port": "Oban"}]}"#,
            r#"{"name": "tide", "port": "Oban"}"#,
            r#"{"name": "tide", "arguments": {}, "port": "Oban", "id": 1}"#,
            r#"{"name": "functions.tide", "args": {"port": "Oban"}}"#,
            r#"{"name": "tide", "arguments": {"port": "Oban}}"#,
            &format!(r#"{{"type": "function", "function": {call}}}"#),
            &format!("{{{call}}}"),
            &format!("```json\n{call}\n```"),
            "<function=tide><parameter=port>Oban</parameter></function>",
        ] {
            let reply = format!("<tool_call>\n{written}\n</tool_call>");
            assert_reads(&chat_prompt, &reply, "", "", json!([arguments]));
        }
        for reply in [call.into(), format!("```json\n{call}\n```"), format!("<tool_call>{call}")] {
            assert_reads(&chat_prompt, &reply, "", "", json!([arguments]));
        }
        let unclosed = call.trim_end_matches('}');
        for reply in [
            format!("<tool_call>[{call}, {call}]</tool_call>"),
            format!("<tool_call>{call}\n{call}</tool_call>"),
            format!("<tool_call>{unclosed}\n<tool_call>{call}"),
        ] {
            assert_reads(&chat_prompt, &reply, "", "", json!([arguments, arguments]));
        }
        assert_reads(
            &chat_prompt,
            &format!("<tool_call>{call}\nIt is \"so\"."),
            "",
            "It is \"so\".",
            json!([arguments]),
        );
        for text in [
            r#"<tool_call>{"arguments": {"port": "Oban"}}</tool_call>"#,
            r#"<tool_call>{"name": "tide", "arguments": "to Oban"}</tool_call>"#,
            r#"{"port": "Oban", "name": "tide"}"#,
            "```json\n[1]\n```",
        ] {
            assert_reads(&chat_prompt, text, "", text, json!([]));
        }
    }
}

#[test]
fn malformed_harmony_headers_lose_nothing() {
    let chat_prompt = chat_prompt("harmony");
    for (reply, text, calls) in [
        (
            r#"<|channel|>commentary to=functions.tide json{"days": 2}"#.into(),
            "",
            json!([{"days": 2}]),
        ),
        (format!(r#"{HARMONY_HEADER}"{{\"days\": 2}}"<|call|>"#), "", json!([{"days": 2}])),
        (format!("{HARMONY_HEADER}<|call|>"), "", json!([{}])),
        (format!("{HARMONY_HEADER}to Oban<|call|>"), "to Oban", json!([])),
        ("<|channel|>final At noon.".into(), "At noon.", json!([])),
    ] {
        assert_reads(&chat_prompt, &reply, "", text, calls);
    }
}

#[test]
fn an_xml_value_may_hold_any_tag() {
    let chat_prompt = chat_prompt("xml");
    for value in [
        "<config><parameter>7</parameter></config>",
        "<parameter>\n  <name>a</name>\n</parameter>\n<parameter>\n</parameter>",
        "a </function> b </tool_call> c <tool_call> d </think> e <parameter=days> f",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "<parameter=a>1</parameter><parameter=b>2</parameter>",
        &xml(&parameter("days", "7")),
    ] {
        let text = parameter("port", value);
        let number = parameter("days", "2");
        let meant = json!({"port": value, "days": 2});
        for call in [xml(&format!("{text}{number}")), xml(&format!("{number}{text}"))] {
            assert_reads(&chat_prompt, &format!("</think>{call}"), "", "", json!([meant]));
            assert_reads(
                &chat_prompt,
                &format!("</think>{call}\n{call}"),
                "",
                "",
                json!([meant, meant]),
            );
        }
    }
}

#[test]
fn malformed_xml_calls_are_repaired() {
    let chat_prompt = chat_prompt("xml");
    let port = parameter("port", "Oban");
    let days = parameter("days", "2");
    let whole = xml(&format!("{port}{days}"));
    let meant = json!({"port": "Oban", "days": 2});
    let mut calls = vec![
        whole.replace("</parameter>\n", ""),
        whole.replace('\n', ""),
        whole.replace("=port>", "=\"port\""),
        whole.replace("</parameter>\n</function>\n</tool_call>", ""),
        r#"<tool_call>{"name": "tide", "arguments": {"port": "Oban", "days": 2}}</tool_call>"#
            .into(),
    ];
    let tags = ["<tool_call>\n", "</parameter>\n", "</function>\n", "</tool_call>"];
    calls.extend(tags.map(|tag| whole.replacen(tag, "", 1)));
    for call in calls {
        assert_reads(&chat_prompt, &format!("</think>{call}"), "", "", json!([meant]));
        assert_reads(
            &chat_prompt,
            &format!("</think>{call}\n{whole}"),
            "",
            "",
            json!([meant, meant]),
        );
    }
    let chatty = xml(&format!("{port}And then:\n{days}"));
    assert_reads(&chat_prompt, &format!("</think>{chatty}"), "", "And then:", json!([meant]));
    let python = xml(&(parameter("hours", "[{'at': None},]") + &parameter("note", "['a']")));
    let meant = json!([{"hours": [{"at": null}], "note": "['a']"}]);
    assert_reads(&chat_prompt, &format!("</think>{python}"), "", "", meant);
    let mention = "Use <function=tide> for that.";
    assert_reads(&chat_prompt, &format!("</think>{mention}"), "", mention, json!([]));
}

#[test]
fn a_call_before_the_end_of_reasoning_counts_unless_it_is_a_draft() {
    let in_xml = |port: &str| xml(&parameter("port", port));
    let in_json = |port: &str| {
        format!(
            "<tool_call>\n{}\n</tool_call>",
            json!({"name": "tide", "arguments": {"port": port}})
        )
    };
    type Call<'a> = &'a dyn Fn(&str) -> String;
    let forms: [(_, _, Call); 2] =
        [(chat_prompt("xml"), "", &in_xml), (chat_prompt("json"), "<think>", &in_json)];
    for (chat_prompt, start, call) in forms {
        let a = call("a");
        let b = call("b");
        let check = |rest: String, reasoning: &str, text, ports: &[&str]| {
            let calls = ports.iter().map(|port| json!({"port": port})).collect();
            assert_reads(&chat_prompt, &format!("{start}So.\n{rest}"), reasoning, text, calls);
        };
        check(a.clone(), "So.", "", &["a"]);
        check(format!("{a}\n{b}\n</think>\n"), "So.", "", &["a", "b"]);
        check(format!("{a}\nOne moment."), "So.", "One moment.", &["a"]);
        check(format!("{a}\n</think>\nOne moment."), "So.", "One moment.", &["a"]);
        check(call("x </think> y"), "So.", "", &["x </think> y"]);
        check(format!("{a}\n</think>\n{b}"), &format!("So.\n{a}"), "", &["b"]);
        check(format!("{a} No.</think>Noon."), &format!("So.\n{a} No."), "Noon.", &[]);
        let broken = call("@").split('@').next().unwrap().to_owned();
        check(format!("{broken} hm</think>Noon."), &format!("So.\n{broken} hm"), "Noon.", &[]);
    }
}

const FRAGMENTS: &str = "<tool_call>|</tool_call>|<think>|</think>|<function=tide>|</function>|\
    <parameter=port>|<parameter=hours>|</parameter>|\n|\n| |{|}|[|]|(|)|\"|\"|'|\\|\\u|d83c|,|:|\
    ```|//|/*|True|-1e|ø|🌊|\u{a0}|\0|\"name\": \"tide\"|\"arguments\": |<|x|\
    “|”|’|C:|\\n|\t|,000";

fn noise(random: &mut Rng, most: usize) -> String {
    let fragments = Vec::from_iter(FRAGMENTS.split('|'));
    (0..random.usize(..=most)).map(|_| *random.choice(&fragments).unwrap()).collect()
}

fn any_json(random: &mut Rng, depth: usize) -> Value {
    match random.u8(..if depth == 0 { 4 } else { 6 }) {
        0 => random.choice([json!(null), json!(true), json!(-1.5e30), json!(7)]).unwrap(),
        1..4 => noise(random, 6).into(),
        4 => (0..random.u8(..3)).map(|_| any_json(random, depth - 1)).collect(),
        _ => any_object(random, depth - 1),
    }
}

fn any_object(random: &mut Rng, depth: usize) -> Value {
    (0..random.u8(..4)).map(|_| (noise(random, 2), any_json(random, depth))).collect()
}

#[test]
fn valid_json_arguments_are_passed_on_byte_for_byte() {
    for (chat_prompt, before, after) in json_forms() {
        for seed in 0..150 {
            let arguments = any_object(&mut Rng::with_seed(seed), 2);
            let written =
                if seed % 2 == 0 { format!("{arguments}") } else { format!("{arguments:#}") };
            let encode = |text| tokenizer().encode(text).unwrap();
            let ids = [encode(before), spelt(written.as_bytes()), encode(after)].concat();
            let expected = [ReplyPart::Call("tide".into()), ReplyPart::Arguments(written)];
            assert_eq!(parse(chat_prompt.parser(), &ids), expected, "seed {seed}");
        }
    }
}

#[test]
fn no_damaged_reply_gives_an_invalid_call_or_loses_a_value() {
    let arguments = r#"{"port": "Qq", "hours": [1, {"at": "Zz"}]}"#;
    let in_xml = xml(&(parameter("port", "Qq") + &parameter("hours", r#"[1, {"at": "Zz"}]"#)));
    let mut replies = json_forms()
        .map(|(chat_prompt, a, b)| (chat_prompt, format!("{a}{arguments}{b}")))
        .to_vec();
    replies.push((chat_prompt("xml"), format!("</think>{in_xml}")));
    replies.push((chat_prompt("xml"), format!("So.\n{in_xml}")));
    for (chat_prompt, good) in replies {
        let mut with_calls = 0;
        for seed in 0..300 {
            let mut random = Rng::with_seed(seed);
            let mut reply = good.clone();
            for _ in 0..random.u8(1..4) {
                let start = reply.floor_char_boundary(random.usize(..=reply.len()));
                let end = reply.floor_char_boundary(start + random.usize(..4));
                reply.replace_range(start..end, &noise(&mut random, 2));
            }
            with_calls += usize::from(read(&chat_prompt, &reply).2 != json!([]));
            let ids = tokenizer().encode(&reply).unwrap();
            let given = format!("{:?}", parse(chat_prompt.parser(), &ids));
            // Comments are dropped.
            let may_drop = reply.contains("//") || reply.contains("/*");
            for value in ["Qq", "Zz"].iter().filter(|value| reply.contains(**value) && !may_drop) {
                assert!(given.contains(value), "{given} from {reply:?}");
            }
            // Only the last call of a reply that is cut may be left open.
            let cut = parse_until(
                chat_prompt.parser(),
                &ids[..random.usize(..=ids.len())],
                ReplyParser::finish_cut,
            );
            summary(
                &cut[..cut.iter().rposition(|x| matches!(x, ReplyPart::Call(_))).unwrap_or(0)],
                &reply,
            );
        }
        assert!(with_calls > 60, "{with_calls} calls from {good:?}");
    }
}
