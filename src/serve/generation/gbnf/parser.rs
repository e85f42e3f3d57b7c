//! Reads the text of a GBNF grammar, within the limits that bound the work of compiling it.

use std::collections::HashMap;

use strata_models::Tokenizer;

use super::{Item, Rule, escaped};

const MAX_BYTES: usize = 256 << 10;
/// The most rules, groups and repeats. The compiler may recurse through all of them.
const MAX_RULES: usize = 4096;
const MAX_NESTING: usize = 100;
/// The greatest number in `{m,n}`.
const MAX_REPEATS: usize = 4096;

/// A result whose error is what is wrong with the grammar.
type Result<T> = std::result::Result<T, String>;

/// Returns the rules, and the index of `root`.
pub(super) fn parse(gbnf: &str, tokenizer: &Tokenizer) -> Result<(Vec<Rule>, usize)> {
    if gbnf.len() > MAX_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_BYTES}", gbnf.len()));
    }
    let mut parser = Parser { rest: gbnf, rules: Vec::new(), indices: HashMap::new(), tokenizer };
    if let Err(problem) = parser.definitions() {
        let line = 1 + gbnf[..gbnf.len() - parser.rest.len()].matches('\n').count();
        return Err(format!("line {line}: {problem}"));
    }
    let root = parser.index_of("root")?;
    let undefined = parser.indices.iter().filter(|&(_, &index)| parser.rules[index].is_empty());
    match undefined.map(|(name, _)| name).min() {
        Some(name) => Err(format!("the rule `{name}` is not defined")),
        None => Ok((parser.rules, root)),
    }
}

/// The text that is left to read, and the rules so far. One that is only named has no alternatives.
struct Parser<'a> {
    rest: &'a str,
    rules: Vec<Rule>,
    indices: HashMap<&'a str, usize>,
    tokenizer: &'a Tokenizer,
}

impl<'a> Parser<'a> {
    fn definitions(&mut self) -> Result<()> {
        self.skip_space();
        while !self.rest.is_empty() {
            let name = self.take_while(is_in_name);
            if name.is_empty() {
                return Err(self.expected("the name of a rule"));
            }
            self.skip_space();
            self.require("::=")?;
            let index = self.index_of(name)?;
            self.rules[index] = self.alternatives(0)?;
        }
        Ok(())
    }

    fn alternatives(&mut self, depth: usize) -> Result<Rule> {
        if depth > MAX_NESTING {
            return Err(format!("it is over the limit of {MAX_NESTING} levels of parentheses"));
        }
        let mut alternatives = vec![self.sequence(depth)?];
        while self.eat("|") {
            alternatives.push(self.sequence(depth)?);
        }
        Ok(alternatives)
    }

    fn sequence(&mut self, depth: usize) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        loop {
            self.skip_space();
            if let Some((least, most)) = self.repeat()? {
                let item = items.pop().ok_or("there is nothing before it to repeat")?;
                items.push(Item::Repeat { rule: self.add(vec![vec![item]])?, least, most });
            } else if let Some(item) = self.item(depth)? {
                items.push(item);
            } else {
                return Ok(items);
            }
        }
    }

    /// Reads an item, unless the sequence ends here.
    fn item(&mut self, depth: usize) -> Result<Option<Item>> {
        let start = self.rest;
        Ok(Some(if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.character()?);
            }
            Item::Text(text)
        } else if self.eat("[") {
            self.class()?
        } else if self.eat(".") {
            Item::Class("(?s:.)".into())
        } else if self.eat("(") {
            let group = self.alternatives(depth + 1)?;
            self.require(")")?;
            Item::Rule(self.add(group)?)
        } else if self.rest.starts_with(['<', '!']) {
            self.token()?
        } else {
            let name = self.take_while(is_in_name);
            self.skip_space();
            if name.is_empty() || self.rest.starts_with("::=") {
                self.rest = start;
                return Ok(None);
            }
            Item::Rule(self.index_of(name)?)
        }))
    }

    /// Reads `*`, `+`, `?` or `{m,n}`, and returns the least and the most repeats.
    fn repeat(&mut self) -> Result<Option<(usize, Option<usize>)>> {
        for (sign, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.eat(sign) {
                return Ok(Some(bounds));
            }
        }
        if !self.eat("{") {
            return Ok(None);
        }
        let least = self.count()?.ok_or_else(|| self.expected("a number"))?;
        let most = if self.eat(",") { self.count()? } else { Some(least) };
        self.require("}")?;
        match most {
            Some(most) if most < least => Err(format!("{{{least},{most}}} is an empty range")),
            _ => Ok(Some((least, most))),
        }
    }

    fn count(&mut self) -> Result<Option<usize>> {
        self.skip_space();
        let digits = self.take_while(|character| character.is_ascii_digit());
        self.skip_space();
        match digits.parse::<usize>() {
            _ if digits.is_empty() => Ok(None),
            Ok(count) if count <= MAX_REPEATS => Ok(Some(count)),
            _ => Err(format!("it is over the limit of {MAX_REPEATS} repeats")),
        }
    }

    /// Reads a class of characters, after its `[`.
    fn class(&mut self) -> Result<Item> {
        let negation = if self.eat("^") { "^" } else { "" };
        let mut ranges = String::new();
        while !self.eat("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let last = if is_range { self.character()? } else { first };
            if last < first {
                return Err(format!("the range from {first:?} to {last:?} is empty"));
            }
            ranges += &format!("{}-{}", escaped(first), escaped(last));
        }
        if ranges.is_empty() {
            return Err("a class has no characters".into());
        }
        Ok(Item::Class(format!("[{negation}{ranges}]")))
    }

    /// Reads one character of a text or a class, which may be an escape.
    fn character(&mut self) -> Result<char> {
        let is_escape = self.eat("\\");
        let character = self.rest.chars().next().ok_or("a text or a class is never closed")?;
        self.rest = &self.rest[character.len_utf8()..];
        let digits = match character {
            _ if !is_escape => return Ok(character),
            '\\' | '"' | '[' | ']' | '-' => return Ok(character),
            't' => return Ok('\t'),
            'r' => return Ok('\r'),
            'n' => return Ok('\n'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(format!("`\\{character}` is not an escape")),
        };
        let code = self.rest.get(..digits).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let expected = || self.expected(&format!("a character's code in {digits} hex digits"));
        let character = code.and_then(char::from_u32).ok_or_else(expected)?;
        self.rest = &self.rest[digits..];
        Ok(character)
    }

    /// Reads `<name>`, `<[id]>` or `<[first-last,id]>`. After `!`, it stands for any other token.
    fn token(&mut self) -> Result<Item> {
        let negation = if self.eat("!") { "^" } else { "" };
        self.require("<")?;
        let inside = self.take_while(|character| character != '>');
        self.require(">")?;
        let ids = match inside.strip_prefix('[').and_then(|ids| ids.strip_suffix(']')) {
            Some(ids) => {
                let vocabulary = self.tokenizer.vocab_size();
                let is_known =
                    |id: &str| id.trim().parse::<usize>().is_ok_and(|id| id < vocabulary);
                if !ids.split([',', '-']).all(is_known) {
                    return Err(format!("expected token ids below {vocabulary}, not <{inside}>"));
                }
                ids.split_whitespace().collect()
            }
            None => {
                let id = self.tokenizer.token_id(&format!("<{inside}>"));
                id.ok_or_else(|| format!("the model has no token <{inside}>"))?.to_string()
            }
        };
        Ok(Item::Token(format!("<[{negation}{ids}]>")))
    }

    fn index_of(&mut self, name: &'a str) -> Result<usize> {
        if let Some(&index) = self.indices.get(name) {
            return Ok(index);
        }
        let index = self.add(Rule::new())?;
        self.indices.insert(name, index);
        Ok(index)
    }

    fn add(&mut self, rule: Rule) -> Result<usize> {
        if self.rules.len() == MAX_RULES {
            return Err(format!("it is over the limit of {MAX_RULES} rules, groups and repeats"));
        }
        self.rules.push(rule);
        Ok(self.rules.len() - 1)
    }

    /// Skips blank space and comments.
    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.eat("#") {
            self.take_while(|character| character != '\n' && character != '\r');
            self.rest = self.rest.trim_start();
        }
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let end = self.rest.find(|character| !belongs(character)).unwrap_or(self.rest.len());
        let taken;
        (taken, self.rest) = self.rest.split_at(end);
        taken
    }

    /// Skips `text` if it comes next, and returns whether it did.
    fn eat(&mut self, text: &str) -> bool {
        let rest = self.rest.strip_prefix(text);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn require(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.chars().next() {
            Some(found) => format!("expected {what}, found {found:?}"),
            None => format!("expected {what}, found the end"),
        }
    }
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_".contains(character)
}
