//! Translates llama.cpp's grammar format, GBNF, into llguidance's dialect of Lark.
//!
//! llguidance cuts a text into lexemes greedily before it parses them, and GBNF has no such step:
//! `[a-z]+ "s"` would match nothing if its two parts were lexemes. Two translations avoid that. A
//! grammar without recursion becomes one lexeme, which is the faster. In any other grammar, each
//! character is a lexeme.

mod parser;

use strata_models::Tokenizer;

/// The most levels of rules, and the most characters once they are written out, in one lexeme.
const MAX_LEXEME_DEPTH: usize = 64;
const MAX_LEXEME_SIZE: usize = 1 << 18;
/// The most characters and other items in any other grammar. Each becomes a symbol of the parser.
const MAX_SYMBOLS: usize = 20_000;

/// A rule's alternatives, each of which is a sequence. A group is a rule without a name.
type Rule = Vec<Vec<Item>>;

/// One part of a sequence.
enum Item {
    Text(String),
    /// One character, as a regular expression.
    Class(String),
    /// One token, in Lark's notation.
    Token(String),
    /// The rule with this index.
    Rule(usize),
    /// A rule, from `least` to `most` times.
    Repeat {
        rule: usize,
        least: usize,
        most: Option<usize>,
    },
}

/// Returns the grammar in Lark, or what is wrong with it.
pub fn to_lark(gbnf: &str, tokenizer: &Tokenizer) -> Result<String, String> {
    let (rules, root) = parser::parse(gbnf, tokenizer)?;
    let is_lexeme = fit_in_lexeme(&rules, root, 0, &mut { MAX_LEXEME_SIZE }).is_some();
    let symbols = rules.iter().flatten().flatten().map(|item| match item {
        Item::Text(text) => text.chars().count().max(1),
        _ => 1,
    });
    if !is_lexeme && symbols.sum::<usize>() > MAX_SYMBOLS {
        return Err(format!(
            "it is over the limit of {MAX_SYMBOLS} characters and other items, which holds for a \
             grammar with recursion or tokens"
        ));
    }
    // A name in capitals makes a rule part of a lexeme.
    let name = if is_lexeme { "R" } else { "r" };
    let character = |character: char| format!("/{}/", escaped(character));
    let item = |item: &Item| match item {
        Item::Text(text) if text.is_empty() => r#""""#.into(),
        Item::Text(text) if is_lexeme => {
            format!("/{}/", text.chars().map(escaped).collect::<String>())
        }
        Item::Text(text) => Vec::from_iter(text.chars().map(character)).join(" "),
        Item::Class(class) => format!("/{class}/"),
        Item::Token(token) => token.clone(),
        Item::Rule(rule) => format!("{name}{rule}"),
        Item::Repeat { most: Some(0), .. } => r#""""#.into(),
        Item::Repeat { rule, least: 0, most: None } => format!("{name}{rule}*"),
        Item::Repeat { rule, least, most: None } => format!("{name}{rule}{{{least},}}"),
        Item::Repeat { rule, least, most: Some(most) } => format!("{name}{rule}{{{least},{most}}}"),
    };
    let sequence = |items: &Vec<Item>| match items[..] {
        [] => r#""""#.into(),
        _ => Vec::from_iter(items.iter().map(item)).join(" "),
    };
    let mut lark = format!("start: {name}{root}\n");
    for (index, rule) in rules.iter().enumerate() {
        lark +=
            &format!("{name}{index}: {}\n", Vec::from_iter(rule.iter().map(sequence)).join(" | "));
    }
    Ok(lark)
}

/// Takes the size of a rule, written out, from `room`. Returns `None` if it cannot be a lexeme:
/// it has a token, or it is too large or too deep, as any recursive rule is.
fn fit_in_lexeme(rules: &[Rule], rule: usize, depth: usize, room: &mut usize) -> Option<()> {
    if depth > MAX_LEXEME_DEPTH {
        return None;
    }
    for item in rules[rule].iter().flatten() {
        *room = room.checked_sub(1)?;
        match item {
            Item::Text(text) => *room = room.checked_sub(text.len())?,
            Item::Class(_) => {}
            Item::Token(_) => return None,
            Item::Rule(rule) | Item::Repeat { rule, .. } => {
                fit_in_lexeme(rules, *rule, depth + 1, room)?
            }
        }
    }
    Some(())
}

/// Returns a character as a regular expression writes it.
fn escaped(character: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(character))
}
