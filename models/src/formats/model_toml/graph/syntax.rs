//! The expressions on the right of a graph's lines.

use crate::error::excerpt;

/// A result whose error says what is wrong with a line. The caller adds where the line is.
pub(super) type LineResult<T> = Result<T, String>;

pub(super) const MAX_NESTING: usize = 32;
pub(super) const MAX_NAME_BYTES: usize = 256;

/// The syntax tree of an expression.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Expression {
    Number(f64),
    Name(String),
    /// Literal pieces, and the expressions in braces between them.
    Text(Vec<(String, Option<Expression>)>),
    List(Vec<Expression>),
    Negated(Box<Expression>),
    /// Operators of one precedence, from the left. It is flat so that a long sum is not deep.
    Chain(Box<Expression>, Vec<(char, Expression)>),
    Index(Box<Expression>, Vec<Expression>),
    Call(String, Vec<(Option<String>, Expression)>),
}

impl Expression {
    pub fn parse(text: &str) -> LineResult<Self> {
        let mut parser = ExpressionParser { rest: text, depth: 0 };
        let expr = parser.sum()?;
        match parser.peek() {
            None => Ok(expr),
            Some(_) => Err(parser.expected("an operator or the end")),
        }
    }

    /// Returns the names that the expression reads.
    pub fn names(&self) -> Vec<&str> {
        let parts: Vec<&Self> = match self {
            Self::Name(name) => return vec![name],
            Self::Number(_) => Vec::new(),
            Self::Text(pieces) => {
                pieces.iter().filter_map(|(_, interpolated)| interpolated.as_ref()).collect()
            }
            Self::List(items) => items.iter().collect(),
            Self::Negated(x) => vec![x],
            Self::Chain(first, rest) => rest.iter().map(|(_, x)| x).chain([&**first]).collect(),
            Self::Index(list, indices) => indices.iter().chain([&**list]).collect(),
            Self::Call(_, arguments) => arguments.iter().map(|(_, x)| x).collect(),
        };
        parts.into_iter().flat_map(Self::names).collect()
    }
}

pub(super) fn check_name(name: &str) -> LineResult<()> {
    if !name.starts_with(starts_name) || !name.chars().all(continues_name) {
        let rule = "letters, digits, `_` and `.`, starting with a letter";
        return Err(format!("`{}` is not a name: use {rule}", excerpt(name)));
    }
    if name.len() > MAX_NAME_BYTES {
        return Err(format!("`{}` is over the limit of {MAX_NAME_BYTES} bytes", excerpt(name)));
    }
    if ["true", "false", "none"].contains(&name) {
        return Err(format!("`{name}` is a value, and cannot be a name"));
    }
    Ok(())
}

/// Returns the nearest thing to `text` that is a name with no dots.
pub(super) fn identifier(text: &str) -> String {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric());
    let mut name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("_");
    name.truncate(MAX_NAME_BYTES / 2);
    if check_name(&name).is_ok() { name } else { format!("_{name}") }
}

fn starts_name(character: char) -> bool {
    character.is_alphabetic() || character == '_'
}

fn continues_name(character: char) -> bool {
    character.is_alphanumeric() || "_.".contains(character)
}

/// A recursive-descent parser of one expression.
struct ExpressionParser<'a> {
    rest: &'a str,
    depth: usize,
}

impl ExpressionParser<'_> {
    fn sum(&mut self) -> LineResult<Expression> {
        self.chain("+-", |parser| parser.chain("*/%", Self::factor))
    }

    fn chain(
        &mut self,
        operators: &str,
        part: fn(&mut Self) -> LineResult<Expression>,
    ) -> LineResult<Expression> {
        let first = part(self)?;
        let mut rest = Vec::new();
        while let Some(operator) = operators.chars().find(|&operator| self.eat(operator)) {
            rest.push((operator, part(self)?));
        }
        Ok(if rest.is_empty() { first } else { Expression::Chain(first.into(), rest) })
    }

    fn factor(&mut self) -> LineResult<Expression> {
        let outer = self.depth;
        self.descend()?;
        let mut expr =
            if self.eat('-') { Expression::Negated(self.factor()?.into()) } else { self.atom()? };
        while self.eat('[') {
            self.descend()?;
            expr = Expression::Index(expr.into(), self.separated(']', Self::sum)?);
        }
        self.depth = outer;
        Ok(expr)
    }

    fn atom(&mut self) -> LineResult<Expression> {
        if self.eat('(') {
            let inner = self.sum()?;
            return self.require(')').map(|()| inner);
        }
        if self.eat('[') {
            return self.separated(']', Self::sum).map(Expression::List);
        }
        match self.peek() {
            Some(quote @ ('\'' | '"')) => self.text(quote),
            Some('0'..='9' | '.') => self.number(),
            Some(character) if starts_name(character) => match (self.name()?, self.eat('(')) {
                (name, true) => Ok(Expression::Call(name, self.separated(')', Self::argument)?)),
                (name, false) => Ok(Expression::Name(name)),
            },
            _ => Err(self.expected("a name, a number, a text, `(` or `[`")),
        }
    }

    fn argument(&mut self) -> LineResult<(Option<String>, Expression)> {
        match self.sum()? {
            Expression::Name(key) if self.eat('=') => Ok((Some(key), self.sum()?)),
            value => Ok((None, value)),
        }
    }

    fn separated<T>(
        &mut self,
        close: char,
        item: fn(&mut Self) -> LineResult<T>,
    ) -> LineResult<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') && self.peek() != Some(close) {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    fn text(&mut self, quote: char) -> LineResult<Expression> {
        self.rest = &self.rest[1..];
        let mut pieces = Vec::new();
        loop {
            let end =
                self.rest.find([quote, '{']).ok_or(format!("a text lacks its last {quote}"))?;
            let literal = self.rest[..end].to_owned();
            let is_last = self.rest[end..].starts_with(quote);
            self.rest = &self.rest[end + 1..];
            if is_last {
                pieces.push((literal, None));
                return Ok(Expression::Text(pieces));
            }
            pieces.push((literal, Some(self.sum()?)));
            self.require('}')?;
        }
    }

    fn number(&mut self) -> LineResult<Expression> {
        let mut previous = ' ';
        let word = self.take(|character| {
            let is_exponent = "eE".contains(std::mem::replace(&mut previous, character));
            continues_name(character) || (is_exponent && "+-".contains(character))
        });
        match word.replace('_', "").parse() {
            Ok(number) if f64::is_finite(number) => Ok(Expression::Number(number)),
            _ => Err(format!("`{}` is not a number", excerpt(&word))),
        }
    }

    fn name(&mut self) -> LineResult<String> {
        match self.take(continues_name) {
            name if name.len() > MAX_NAME_BYTES => check_name(&name).map(|()| name),
            name => Ok(name),
        }
    }

    fn take(&mut self, mut belongs: impl FnMut(char) -> bool) -> String {
        let end = self.rest.find(|character| !belongs(character)).unwrap_or(self.rest.len());
        let word;
        (word, self.rest) = self.rest.split_at(end);
        word.to_owned()
    }

    fn descend(&mut self) -> LineResult<()> {
        self.depth += 1;
        match self.depth {
            ..=MAX_NESTING => Ok(()),
            _ => Err(format!("the expression nests past the limit of {MAX_NESTING} levels")),
        }
    }

    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        self.rest.chars().next()
    }

    fn eat(&mut self, symbol: char) -> bool {
        let found = self.peek() == Some(symbol);
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn require(&mut self, symbol: char) -> LineResult<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(&format!("`{symbol}`"))) }
    }

    fn expected(&self, what: &str) -> String {
        match self.rest {
            "" => format!("expected {what}, but the expression ends"),
            rest => format!("expected {what} at `{}`", excerpt(rest)),
        }
    }
}
