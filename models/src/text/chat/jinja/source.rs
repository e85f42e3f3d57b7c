//! Checks a template's source against its limits, and rewrites it for minijinja.

use minijinja::Error;
use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::failure;

/// minijinja recurses once for each operator of a chain, and once for each `elif`, with no limit.
const MAX_EXPRESSION_TOKENS: usize = 1000;
const MAX_ELIFS: usize = 2000;

/// The tokens of one `{% %}` or `{{ }}` tag.
type Tag<'a> = [(Token<'a>, Span)];

/// Returns the source to compile. Each of its lines keeps its number.
pub(super) fn prepare(source: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    // The parser reports a faulty token with its line, and reads no further than this does.
    let tokens: Vec<_> = tokenize(source, false, syntax).map_while(Result::ok).collect();
    let is_edge = |(token, _): &(Token, Span)| {
        matches!(token, Token::TemplateData(_) | Token::BlockEnd | Token::VariableEnd)
    };
    let mut prepared = String::new();
    let mut copied = 0;
    let mut elifs = 0;
    for tag in tokens.split(is_edge) {
        let Some((_, last)) = tag.last() else { continue };
        if expression_len(tag) > MAX_EXPRESSION_TOKENS {
            let line = tag[0].1.start_line;
            return Err(failure(format!(
                "line {line}: an expression is over the limit of {MAX_EXPRESSION_TOKENS} \
                 names, values and operators"
            )));
        }
        let [(Token::BlockStart, _), (Token::Ident(keyword), _), rest @ ..] = tag else { continue };
        prepared += &source[copied..last.end_offset as usize];
        copied = last.end_offset as usize;
        match *keyword {
            "elif" => elifs += 1,
            "set" => prepared.extend(targets(rest).iter().map(|name| check_of(name))),
            "macro" => prepared.extend(parameters(rest).into_iter().map(check_of)),
            // This tag marks the assistant's text for training, and renders as a plain scope.
            "generation" | "endgeneration" if rest.is_empty() => {
                prepared.truncate(prepared.len() - "generation".len());
                prepared += "with";
            }
            _ => {}
        }
    }
    if elifs > MAX_ELIFS {
        return Err(failure(format!("the template is over the limit of {MAX_ELIFS} `elif` tags")));
    }
    Ok(prepared + &source[copied..])
}

/// Returns an upper bound on the depth of a tag's syntax tree. Of the items of a list or the
/// arguments of a call, only the longest counts.
fn expression_len(tag: &Tag) -> usize {
    /// The token counts within one pair of brackets.
    #[derive(Default)]
    struct Brackets {
        longest_item: usize,
        tokens: usize,
        longest_inner: usize,
    }
    let len =
        |brackets: &Brackets| brackets.longest_item.max(brackets.tokens + brackets.longest_inner);
    let mut brackets = Brackets::default();
    let mut outer = Vec::new();
    for (token, _) in tag {
        match token {
            Token::Comma => {
                brackets = Brackets { longest_item: len(&brackets), ..Brackets::default() }
            }
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => {
                brackets.tokens += 1;
                outer.push(std::mem::take(&mut brackets));
            }
            Token::ParenClose | Token::BracketClose | Token::BraceClose => {
                let inner = len(&brackets);
                brackets = outer.pop().unwrap_or_default();
                brackets.longest_inner = brackets.longest_inner.max(inner);
            }
            _ => brackets.tokens += 1,
        }
    }
    len(&brackets) + outer.iter().map(len).sum::<usize>()
}

/// Returns what a `set` tag assigns to, such as `x` or `ns.x`. A block that captures text has none.
fn targets(tag: &Tag) -> Vec<String> {
    let mut names = String::new();
    for (token, _) in tag {
        match token {
            Token::Ident(name) => names += name,
            Token::Dot => names.push('.'),
            Token::Comma | Token::ParenOpen | Token::ParenClose => names.push(' '),
            Token::Assign => return names.split_whitespace().map(str::to_owned).collect(),
            _ => break,
        }
    }
    Vec::new()
}

fn parameters<'a>(tag: &Tag<'a>) -> Vec<&'a str> {
    let mut names = Vec::new();
    let mut depth = 0;
    for ((token, _), (next, _)) in tag.iter().zip(tag.iter().skip(1)) {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            _ => {}
        }
        if let (1, Token::ParenOpen | Token::Comma, Token::Ident(name)) = (depth, token, next) {
            names.push(*name);
        }
    }
    names
}

/// Returns tags that pass a variable through [`super::values::checked`]. They go before the end of
/// the template's own tag, which keeps its whitespace control. A string is skipped, since a filter
/// would pay fuel for each of its bytes.
fn check_of(name: &str) -> String {
    let filter = if name.contains('.') { "_checked_attribute" } else { "_checked" };
    format!(" %}}{{% if {name} is not string %}}{{% set {name} = {name}|{filter} %}}{{% endif")
}
