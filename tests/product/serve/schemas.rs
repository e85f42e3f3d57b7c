//! Schemas that are large, odd or malformed.

use fastrand::Rng;
use serde_json::{Value, json};

use super::dialects::{serve, serve_with_context};
use super::http::*;

fn as_format(schema: &Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
}

fn as_tool(parameters: &Value, is_strict: bool) -> Value {
    let function = json!({"name": "t", "parameters": parameters, "strict": is_strict});
    json!({"tools": [{"function": function}], "tool_choice": "required", "parallel_tool_calls": false})
}

fn ask(client: Client, fields: Value, max_tokens: usize) -> Answer {
    let sampled = json!({"temperature": 1, "seed": 1, "reasoning_effort": "none"});
    client.post(CHAT, &with(&with(&question("Hi", max_tokens), sampled), fields))
}

fn object_of(property: Value) -> Value {
    json!({"type": "object", "properties": {"a": property}, "required": ["a"]})
}

#[track_caller]
fn arguments_of(answer: Answer) -> Value {
    let choice = &answer.json(200)["choices"][0];
    assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
    data_of(choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap())
}

/// Returns `count` definitions, each of which `link` makes from a reference to the next.
fn chain(count: usize, link: impl Fn(Value) -> Value) -> Value {
    let reference = |index: usize| json!({"$ref": format!("#/$defs/{index}")});
    let mut definitions: Value =
        (0..count).map(|i| (i.to_string(), link(reference(i + 1)))).collect();
    definitions[count.to_string()] = json!({"type": "object"});
    with(&reference(0), json!({"$defs": definitions}))
}

fn optional_properties(count: usize) -> Value {
    let properties: Value =
        (0..count).map(|i| (format!("p{i}"), json!({"type": "boolean"}))).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

#[test]
fn every_dimension_of_a_schema_has_a_limit() {
    let (client, _, _server) = serve("json");
    let numbers = |count: usize| Vec::from_iter(0..count);
    let doubling = |next: Value| {
        let merged = with(&next, json!({"type": "object"}));
        json!({"properties": {"a": merged, "b": merged}})
    };
    let patterns: Value = (0..33).map(|i| (format!("^{i}$"), true)).collect();
    for (schema, cause) in [
        (chain(2500, object_of), "4096 levels"),
        (chain(5000, |next| next), "4096 levels"),
        (chain(40, doubling), "once they are merged"),
        (json!({"allOf": vec![json!({"anyOf": [{"minimum": 1}, {"maximum": 9}]}); 40]}), "merged"),
        ((0..101).fold(json!({}), |inner, _| json!({"items": inner})), "100 levels"),
        (optional_properties(1001), "1000 properties"),
        (json!({"anyOf": vec![optional_properties(900); 3]}), "squared"),
        (with(&optional_properties(400), json!({"minProperties": 1})), "squared"),
        (json!({"anyOf": vec![json!({"format": "uri"}); 513]}), "512 patterns"),
        (json!({"pattern": r"\p{L}".repeat(129)}), "128 Unicode classes"),
        (json!({"patternProperties": patterns}), "32 `patternProperties`"),
        (json!({"enum": numbers(20_001)}), "20000 subschemas"),
        (json!({"anyOf": vec![true; 1025]}), "1024 schemas"),
        (json!({"const": "a".repeat(16_385)}), "16384 bytes"),
        (json!({"enum": vec!["a".repeat(16_000); 33]}), "524288 bytes"),
        (json!({"anyOf": vec![json!({"pattern": "a".repeat(1000)}); 33]}), "32768 bytes"),
        (json!({"minItems": 65_537}), "65536 for `minItems`"),
    ] {
        let error = &ask(client, as_format(&schema), 1).json(400)["error"];
        assert!(error["message"].as_str().unwrap().contains(cause), "{cause}: {error}");
        assert_eq!(error["param"], "response_format");
    }
    // The longest chains that are within the limits fit the stack.
    ask(client, as_format(&chain(2040, object_of)), 8).json(200);
    ask(client, as_format(&chain(4090, |next| next)), 8).json(200);
}

#[test]
fn an_object_may_have_hundreds_of_optional_properties() {
    let schema = optional_properties(600);
    for template in ["json", "xml"] {
        let (client, _, _server) = serve_with_context(template, 32_768);
        let arguments = arguments_of(ask(client, as_tool(&schema, true), 2000));
        let mut given = arguments.as_object().unwrap().iter();
        assert!(given.all(|(key, x)| schema["properties"][key].is_object() && x.is_boolean()));
    }
}

#[test]
fn an_integer_may_have_the_range_of_64_bits() {
    let (client, _, _server) = serve("json");
    let least_wide = 2_000_000_000_000_000_000_i64;
    for (least, most) in
        [(i64::MIN, i64::MAX), (0, i64::MAX), (least_wide, i64::MAX), (i64::MIN, -least_wide)]
    {
        let schema = object_of(json!({"type": "integer", "minimum": least, "maximum": most}));
        let number = arguments_of(ask(client, as_tool(&schema, true), 400))["a"].take();
        assert!((least..=most).contains(&number.as_i64().unwrap()), "{number}");
        ask(client, as_tool(&schema, false), 60).json(200);
    }
    for schema in [
        json!({"type": ["integer", "null"], "minimum": 0, "maximum": u64::MAX}),
        json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}),
        json!({"type": "string", "maxLength": i64::MAX}),
    ] {
        ask(client, as_format(&schema), 4).json(200);
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_only_in_a_strict_tool() {
    for template in ["json", "xml", "harmony"] {
        let (client, _, _server) = serve(template);
        for odd in [
            json!({"type": "string", "pattern": "^(?!-)[a-z]+$"}),
            json!({"type": "string", "pattern": "("}),
            json!({"type": "array", "uniqueItems": true}),
            json!({"type": "integer", "minimum": 2, "maximum": 1}),
            json!({"type": "dict", "required": true}),
            json!({"$ref": "#/$defs/missing"}),
        ] {
            ask(client, as_tool(&object_of(odd.clone()), false), 4).json(200);
            let error = &ask(client, as_tool(&object_of(odd), true), 4).json(400)["error"];
            assert_eq!(error["param"], "tools", "{error}");
        }
    }
    // The rest of the schema still binds.
    let (client, _, _server) = serve("json");
    let schema = object_of(json!({"enum": ["ab"], "pattern": "^(?!-)"}));
    assert_eq!(arguments_of(ask(client, as_tool(&schema, false), 400)), json!({"a": "ab"}));
}

#[test]
fn a_reference_may_be_a_pointer_an_anchor_or_an_id() {
    let (client, _, _server) = serve("json");
    for reference in ["#/$defs/a%20b", "#seven", "seven.json", "urn:all#/$defs/a b"] {
        let definitions = json!({
            "a b": {"const": 7, "$anchor": "seven"},
            "c": {"$id": "dir/seven.json", "$ref": "#/$defs/d", "$defs": {"d": {"const": 7}}},
        });
        let schema = json!({"$id": "urn:all", "$defs": definitions, "$ref": reference});
        let body = ask(client, as_format(&schema), 100).json(200);
        assert_eq!(data_of(body["choices"][0]["message"]["content"].as_str().unwrap()), 7);
    }
}

#[test]
fn a_required_call_before_the_end_of_reasoning_keeps_to_its_schema() {
    let (client, _, _server) = serve("xml");
    let tool = as_tool(&object_of(json!({"enum": ["ab"]})), false);
    // With `<tool_call>` made the likeliest token, the model never closes its reasoning.
    let eager = json!({"logit_bias": {"378": 100}, "reasoning_effort": "high"});
    assert_eq!(arguments_of(ask(client, with(&tool, eager), 400)), json!({"a": "ab"}));
}

fn any_schema(random: &mut Rng, depth: usize) -> Value {
    let numbers =
        [json!(0), json!(2), json!(-1), json!(0.5), json!(1e300), json!(i64::MIN), json!(u64::MAX)];
    let keyword = |random: &mut Rng| {
        let pick = |random: &mut Rng, words: &str| {
            random.choice(Vec::from_iter(words.split(' '))).unwrap().to_owned()
        };
        let inner = |random: &mut Rng| any_schema(random, depth - 1);
        let (keys, value) = match random.u8(..if depth == 0 { 7 } else { 11 }) {
            0 | 1 => ("type", pick(random, "string integer number array object null any").into()),
            2 => (
                "minimum maximum exclusiveMinimum multipleOf minLength maxLength minItems maxItems \
                 minProperties maxProperties const type",
                random.choice(&numbers).unwrap().clone(),
            ),
            3 => (
                "pattern format const",
                pick(random, r"^a+$ (?=a) \bx [ / ^a$|b date \p{L} a{99999}").into(),
            ),
            4 => ("$ref", pick(random, "# #/$defs/a #/$defs/b #/properties/a #x none").into()),
            5 => ("enum required const", json!([pick(random, "a b </parameter>"), "a"])),
            6 => ("uniqueItems required additionalProperties items enum", random.bool().into()),
            7 => ("items additionalProperties not", inner(random)),
            8 => ("anyOf oneOf allOf prefixItems", json!([inner(random), inner(random)])),
            _ => (
                "properties properties patternProperties",
                json!({"a": inner(random), "b": inner(random)}),
            ),
        };
        (pick(random, keys), value)
    };
    (0..random.u8(..4))
        .map(|_| keyword(random))
        .collect::<Vec<(String, Value)>>()
        .into_iter()
        .collect()
}

#[test]
fn no_schema_harms_the_server_or_gives_an_invalid_call() {
    for (template, seeds) in [("json", 0..60), ("xml", 60..120)] {
        let (client, _, _server) = serve_with_context(template, 8192);
        let mut calls = 0;
        for seed in seeds {
            let mut random = Rng::with_seed(seed);
            let definitions =
                json!({"a": any_schema(&mut random, 1), "b": any_schema(&mut random, 1)});
            let schema =
                with(&object_of(any_schema(&mut random, 2)), json!({"$defs": definitions}));
            let is_strict = seed % 3 == 0;
            let answer = ask(client, as_tool(&schema, is_strict), 120);
            let case = format!("seed {seed}: {schema}\n{answer:?}");
            assert!(answer.status == 200 || (answer.status == 400 && is_strict), "{case}");
            if data_of(&answer.body)["choices"][0]["finish_reason"] == "tool_calls" {
                assert!(arguments_of(answer).get("a").is_some(), "{case}");
                calls += 1;
            }
        }
        assert!(calls > 5, "{template}: {calls} calls");
        assert_eq!(client.get("/health").json(200)["failures"], 0);
    }
}

#[test]
fn a_refused_schema_is_told_its_cause() {
    for template in ["json", "xml"] {
        let (client, _, _server) = serve(template);
        let pattern = |pattern| object_of(json!({"type": "string", "pattern": pattern}));
        for (schema, cause) in [
            (pattern(r"(?<=a)b\1"), "look-behind, is not supported, in the pattern"),
            (pattern(r"(a)\1"), "backreferences are not supported"),
            (pattern("[b-a]"), "invalid character class range"),
            (json!({"$ref": "#"}), "leads back to itself"),
            (object_of(json!({"$ref": "#/properties/a"})), "leads back to itself"),
            (object_of(json!({"oneOf": [{"type": "string"}, {"minLength": 2}]})), "use `anyOf`"),
            (object_of(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        ] {
            // The XML format has no rule for the parameters as a whole.
            let is_read = template == "json" || schema["properties"].is_object();
            for fields in
                [as_format(&schema)].into_iter().chain(is_read.then(|| as_tool(&schema, true)))
            {
                let fields = with(&fields, json!({"reasoning_effort": "high"}));
                let message = ask(client, fields, 1).json(400)["error"]["message"].to_string();
                assert!(message.contains(cause) && !message.contains(": at "), "{message}");
            }
            ask(client, as_tool(&schema, false), 4).json(200);
        }
    }
    let (client, _, _server) = serve("json");
    let endless = as_format(&json!({"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}));
    let error = ask(client, endless, 20).json(400).to_string();
    assert!(error.contains("refers back to it"), "{error}");
}

#[test]
fn a_custom_tool_is_called_with_the_text_that_a_function_would_get() {
    let (client, _, _server) = serve("json");
    let parameters = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    let function = json!({"type": "function", "function": {"name": "t", "parameters": parameters}});
    let custom = json!({"type": "custom", "custom": {"name": "t"}});
    let forcing = |tool: &Value| json!({"tools": [tool], "tool_choice": tool});
    let input = arguments_of(ask(client, forcing(&function), 1200))["input"].take();
    assert_ne!(input, "");

    for tool in [&custom, &json!({"type": "custom", "name": "t"})] {
        let body = ask(client, forcing(tool), 1200).json(200);
        let call = &body["choices"][0]["message"]["tool_calls"][0];
        let custom = json!({"name": "t", "input": input});
        assert_eq!(*call, json!({"id": call["id"], "type": "custom", "custom": custom}));
    }
    let stream = ask(client, with(&forcing(&custom), json!({"stream": true})), 1200);
    assert_eq!(stream.joined("/choices/0/delta/tool_calls/0/type"), "custom");
    assert_eq!(input, stream.joined("/choices/0/delta/tool_calls/0/custom/input"));
}
