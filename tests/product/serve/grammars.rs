//! Replies that are held to a GBNF grammar.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::http::*;
use crate::support::*;

/// Returns the different replies among many, drawn almost evenly from what `grammar` allows.
fn replies(client: Client, grammar: &str) -> BTreeSet<String> {
    let request = json!({
        "prompt": "a", "grammar": grammar, "n": 48, "max_tokens": 60, "temperature": 100, "top_k": 0,
        "top_p": 1, "seed": 1,
    });
    let body = client.post(COMPLETIONS, &request).json(200);
    let choices = body["choices"].as_array().unwrap().iter();
    let ended = choices.filter(|choice| choice["finish_reason"] == "stop");
    ended.map(|choice| choice["text"].as_str().unwrap().into()).collect()
}

#[test]
fn replies_are_all_that_the_grammar_allows_and_no_more() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    for (rules, language) in [
        // A greedy lexer would lose a text of each of the first two.
        (r#"[x-y]{1,2} "y""#, &["xy", "yy", "xxy", "xyy", "yxy", "yyy"][..]),
        (r#""q" "zx" | "qzz""#, &["qzx", "qzz"]),
        (r#""xz"? ("/" | )"#, &["", "/", "xz", "xz/"]),
        (r#""\x41\u00e9\U0001F9AD\"\\\n" [\]-] "z"{0}"#, &["Aé🦭\"\\\n]", "Aé🦭\"\\\n-"]),
        (
            "one-2 # a comment\n  | [^\\x00-y{-\\U0010FFFF]\none-2 ::= (\n\"#\"\n){ 2 }",
            &["##", "z"],
        ),
    ] {
        let language = BTreeSet::from_iter(language.iter().map(|text| text.to_string()));
        assert_eq!(replies(client, &format!("root ::= {rules}")), language, "{rules}");
        // This rule adds no text, but makes the grammar recursive.
        let recursive = format!("root ::= rest | root\nrest ::= {rules}");
        assert_eq!(replies(client, &recursive), language, "{recursive}");
    }
    let lists = replies(client, r#"root ::= "[" (root ("," root)?)? "]" | "1""#);
    assert!(lists.iter().any(|text| text.starts_with("[[")), "{lists:?}");
    lists.iter().for_each(|text| _ = data_of(text));
    let tokens = replies(client, r#"root ::= <think> <[70-71]> "!""#);
    assert_eq!(Vec::from_iter(tokens), ["<think>g!", "<think>h!"]);
    let long = replies(client, r#"root ::= "z"{3,} ."#);
    assert!(long.len() > 9 && long.iter().all(|text| text.starts_with("zzz") && text.len() > 3));

    let chat = with(&question("Hi", 20), json!({"grammar": r#"root ::= "yes""#}));
    assert_eq!(client.post(CHAT, &chat).json(200)["choices"][0]["message"]["content"], "yes");
}

#[test]
fn a_grammar_does_not_lift_a_ban() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    let post = |tokens: &str| {
        let grammar = format!("root ::= <[{tokens}]>");
        let request = json!({"prompt": "a", "grammar": grammar, "logit_bias": {"70": false}});
        client.post(COMPLETIONS, &request)
    };
    assert_eq!(post("70-71").json(200)["choices"][0]["text"], "h");
    assert!(post("70").json(400)["error"].to_string().contains("no token is allowed"));
}

#[test]
fn a_bad_or_huge_grammar_is_refused_with_its_cause() {
    let (client, _server) = host(model(&fixture("qwen3"), &[], cpu()), |_| {});
    let refuses = |more: Value, cause: &str| {
        let error = &client.post(CHAT, &with(&question("Hi", 1), more)).json(400)["error"];
        assert!(
            error["param"] == "grammar" && error.to_string().contains(cause),
            "{cause}: {error}"
        );
    };
    let chain = |len: usize| {
        let rules = (0..len).map(|index| format!("r{index} ::= r{}\n", index + 1));
        format!("root ::= r0\n{}r{len} ::= \"a\"", rules.collect::<String>())
    };
    for (grammar, cause) in [
        (r#"start ::= "a""#, "`root` is not defined"),
        ("root ::= fog", "`fog` is not defined"),
        ("\nroot ::= (\"a\"", "line 2: expected `)`"),
        (r#"root ::= "a"#, "never closed"),
        (r#"root ::= "\q""#, "not an escape"),
        ("root ::= [z-a]", "is empty"),
        ("root ::= *", "nothing before it"),
        ("root ::= <fog>", "no token <fog>"),
        ("root ::= <[384]>", "below 384"),
        ("root ::= root", "no text fits"),
        (r#"root ::= "a"{4097}"#, "limit of 4096 repeats"),
        (&format!("root ::= {}", "(".repeat(9999)), "limit of 100 levels"),
        (&format!("root ::= root | \"{}\"", "a".repeat(20_000)), "limit of 20000 characters"),
        (&chain(5000), "limit of 4096 rules"),
        (&format!("root ::= \"{}\"", "a".repeat(1 << 18)), "limit is 262144"),
    ] {
        refuses(json!({"grammar": grammar}), cause);
    }
    let good = json!({"grammar": chain(4000)});
    refuses(with(&good, json!({"ignore_eos": true})), "past its end");
    refuses(json!({"grammar": chain(1), "response_format": {"type": "json_object"}}), "a schema");
    let body = client.post(CHAT, &with(&question("Hi", 3), good)).json(200);
    assert_eq!(body["choices"][0]["message"]["content"], "a");
}
