//! Builds a file's graph by evaluating its lines in order.

use std::collections::{HashMap, VecDeque};

use strata_core::decoder::{POSITIONS, SEQUENCES, Step, TOKENS, WANTED};
use strata_core::{Builder, DType, Dim, Op, SizeExpr, Type, Value, dims};

use super::call::{self, Argument};
use super::syntax::{Expression, LineResult};
use super::value::ExprValue;
use super::{Block, GraphFile, Line, RETURN, row_check, unknown};
use crate::error::{Error, Result};
use crate::formats::weights::Weights;
use crate::host_input::HOST_INPUT;

const MAX_NODES: usize = 100_000;
/// Expressions evaluated in all. It bounds repeats within repeats that add no node.
const MAX_STEPS: usize = 2_000_000;
/// A call of a block takes about as long as this many.
const BLOCK_STEPS: usize = 8;
/// And arithmetic on named sizes as this many.
const SIZE_STEPS: usize = 32;
/// Expressions within expressions, through blocks too. It bounds the stack.
const MAX_DEPTH: usize = 96;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_SIZES: usize = 64;

/// The interpreter of a graph file. It adds nodes to a builder, within limits on work and depth.
pub(super) struct Evaluator<'a> {
    file: &'a GraphFile,
    pub g: &'a Builder,
    /// Present in a language model.
    pub step: Option<&'a Step>,
    pub weights: &'a Weights,
    /// A weight that is named twice is one constant, and so one copy on the device.
    pub used_weights: HashMap<String, Value>,
    pub sizes: Vec<Dim>,
    /// The top level, then each block being called. Nothing is popped after a fault, so that
    /// this and `path` say where it was.
    frames: Vec<CallFrame<'a>>,
    pub path: Vec<String>,
    steps: usize,
    depth: usize,
}

/// The names and the current line of the top level, or of one call of a block.
#[derive(Default)]
struct CallFrame<'a> {
    block: Option<&'a Block>,
    line: Option<&'a Line>,
    names: HashMap<&'a str, ExprValue<'a>>,
}

impl<'a> Evaluator<'a> {
    pub fn new(file: &'a GraphFile, g: &'a Builder, weights: &'a Weights) -> Self {
        Self {
            file,
            g,
            step: None,
            weights,
            used_weights: HashMap::new(),
            sizes: Vec::new(),
            frames: vec![CallFrame::default()],
            path: Vec::new(),
            steps: 0,
            depth: 0,
        }
    }

    /// Gives the graph the inputs of a language model.
    pub fn with_step(mut self, step: &'a Step) -> Result<Self> {
        let inputs =
            [(TOKENS, step.tokens), (POSITIONS, step.paging.positions), (WANTED, step.wanted)];
        self.frames[0].names.extend(inputs.map(|(name, value)| (name, ExprValue::Tensor(value))));
        self.sizes = [TOKENS, WANTED, SEQUENCES].map(Dim::from).into();
        if let Some(table) = &self.weights.table {
            let rows = self.g.input(HOST_INPUT, DType::F32, dims![TOKENS, table.width()])?;
            self.frames[0].names.insert(HOST_INPUT, ExprValue::Tensor(rows));
        }
        Ok(Self { step: Some(step), ..self })
    }

    /// Adds the nodes to the builder, and hands each output to `output`.
    pub fn build(&mut self, output: impl FnMut(&str, Value) -> LineResult<()>) -> Result<()> {
        self.top_level(output).map_err(|problem| self.locate(&problem))?;
        // The file format defines a node's layer by the first number in its name.
        self.g.declare_numbered_layers();
        Ok(())
    }

    fn top_level(
        &mut self,
        mut output: impl FnMut(&str, Value) -> LineResult<()>,
    ) -> LineResult<()> {
        let file = self.file;
        file.constants.iter().try_for_each(|line| self.define(line, Self::evaluate))?;
        file.inputs.iter().try_for_each(|line| self.define(line, Self::input))?;
        // An input may share its name with a size, which is then written in quotes.
        for name in file.inputs.iter().flat_map(|line| line.expr.names()) {
            if self.sizes.contains(&name.into()) {
                self.frames[0].names.entry(name).or_insert_with(|| ExprValue::Text(name.into()));
            }
        }
        file.nodes.iter().try_for_each(|line| self.define(line, Self::evaluate))?;
        file.outputs.iter().try_for_each(|line| {
            let item = self.on_line(line, |this, expr| {
                let item = this.evaluate(expr)?;
                output(&line.name, this.tensor(&item)?).map(|()| item)
            })?;
            self.frames[0].names.entry(&line.name).or_insert(item);
            Ok(())
        })
    }

    fn define(
        &mut self,
        line: &'a Line,
        evaluate: fn(&mut Self, &'a Expression) -> LineResult<ExprValue<'a>>,
    ) -> LineResult<()> {
        let item =
            self.on_line(line, |this, expr| match this.frames[0].names.get(&*line.name) {
                Some(_) => Err("that name is already taken".into()),
                None => evaluate(this, expr),
            })?;
        self.frames[0].names.insert(&line.name, item);
        Ok(())
    }

    fn on_line(
        &mut self,
        line: &'a Line,
        evaluate: impl FnOnce(&mut Self, &'a Expression) -> LineResult<ExprValue<'a>>,
    ) -> LineResult<ExprValue<'a>> {
        let outer = self.path.len();
        self.frame().line = Some(line);
        self.path.extend((line.name != RETURN).then(|| line.name.clone()));
        let item = evaluate(self, &line.expr)?;
        self.path.truncate(outer);
        Ok(item)
    }

    /// Declares an input of a type such as `f32[rows, 4]`. A name in it that is not a constant
    /// declares a named size.
    fn input(&mut self, ty: &'a Expression) -> LineResult<ExprValue<'a>> {
        let malformed = || "expected a type such as \"f32[rows, 4]\" or \"u32[tokens]\"".to_owned();
        let Expression::Index(dtype, dims) = ty else { return Err(malformed()) };
        let Expression::Name(dtype) = &**dtype else { return Err(malformed()) };
        let mut shape = Vec::new();
        for dim in dims {
            let dim = match dim {
                Expression::Name(name)
                    if matches!(self.find(name), None | Some(ExprValue::Tensor(_))) =>
                {
                    Dim::from(&**name)
                }
                expr => self.evaluate(expr)?.dim()?,
            };
            if matches!(dim, Dim::Named(_)) && !self.sizes.contains(&dim) {
                self.sizes.push(dim.clone());
            }
            if self.sizes.len() > MAX_SIZES {
                return Err(format!("the graph is over the limit of {MAX_SIZES} named sizes"));
            }
            shape.push(dim);
        }
        let input = self.g.input(&self.name(), dtype.parse().map_err(message)?, shape);
        self.added(input).map(ExprValue::Tensor)
    }

    fn evaluate(&mut self, expr: &'a Expression) -> LineResult<ExprValue<'a>> {
        self.charge(1)?;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("blocks and calls nest past the limit of {MAX_DEPTH} levels"));
        }
        let item = match expr {
            Expression::Number(number) => ExprValue::Number(*number),
            Expression::Name(name) => self.find(name).ok_or_else(|| self.undefined(name))?,
            Expression::Text(pieces) => self.text(pieces)?,
            Expression::List(items) => {
                ExprValue::list(items.iter().map(|x| self.evaluate(x)).collect::<LineResult<_>>()?)?
            }
            Expression::Negated(x) => match self.evaluate(x)? {
                ExprValue::Number(number) => ExprValue::Number(-number),
                x => self.call("neg", vec![(None, x)])?,
            },
            Expression::Chain(first, rest) => {
                rest.iter().try_fold(self.evaluate(first)?, |left, (operator, right)| {
                    let right = self.evaluate(right)?;
                    self.infix(left, *operator, right)
                })?
            }
            Expression::Index(list, places) => self.index(list, places)?,
            Expression::Call(name, arguments) => {
                let evaluated =
                    arguments.iter().map(|(key, x)| Ok((key.as_deref(), self.evaluate(x)?)));
                let arguments = evaluated.collect::<LineResult<_>>()?;
                self.call(name, arguments)?
            }
        };
        self.depth -= 1;
        Ok(item)
    }

    fn text(&mut self, pieces: &'a [(String, Option<Expression>)]) -> LineResult<ExprValue<'a>> {
        let mut text = String::new();
        for (literal, interpolated) in pieces {
            text += literal;
            match interpolated.as_ref().map(|expr| self.evaluate(expr)).transpose()? {
                Some(ExprValue::Number(number)) => text += &number.to_string(),
                Some(item) => text += &item.text()?,
                None => {}
            }
            if text.len() > MAX_TEXT_BYTES {
                return Err(format!("a text is over the limit of {MAX_TEXT_BYTES} bytes"));
            }
        }
        Ok(ExprValue::Text(text.into()))
    }

    fn index(
        &mut self,
        list: &'a Expression,
        places: &'a [Expression],
    ) -> LineResult<ExprValue<'a>> {
        places.iter().try_fold(self.evaluate(list)?, |list, place| {
            if let ExprValue::Tensor(_) = list {
                return Err("only a list has an index; for a tensor, use slice or gather".into());
            }
            let items = list.items()?;
            Ok(items[self.evaluate(place)?.index_below(items.len())?].clone())
        })
    }

    fn infix(
        &mut self,
        left: ExprValue<'a>,
        operator: char,
        right: ExprValue<'a>,
    ) -> LineResult<ExprValue<'a>> {
        let (op, on_numbers): (_, fn(f64, f64) -> f64) = match operator {
            '+' => (Some("add"), |a, b| a + b),
            '-' => (Some("sub"), |a, b| a - b),
            '*' => (Some("mul"), |a, b| a * b),
            '/' => (Some("div"), |a, b| a / b),
            _ => (None, f64::rem_euclid),
        };
        match (op, left, right) {
            (_, ExprValue::Number(a), ExprValue::Number(b)) => match on_numbers(a, b) {
                result if result.is_finite() => Ok(ExprValue::Number(result)),
                _ => Err(format!("{a:?} {operator} {b:?} is not a finite number")),
            },
            (Some(_), a, b) if [&a, &b].into_iter().any(|x| self.is_size(x)) => {
                self.charge(SIZE_STEPS)?;
                let combine = match operator {
                    '+' => SizeExpr::plus,
                    '-' => SizeExpr::minus,
                    '*' => SizeExpr::times,
                    _ => SizeExpr::over,
                };
                let size = combine(&a.size()?, &b.size()?).map_err(message)?;
                Ok(size
                    .constant()
                    .map_or(ExprValue::Size(size.into()), |x| ExprValue::Number(x as f64)))
            }
            (Some(op), left, right) => self.call(op, vec![(None, left), (None, right)]),
            (None, ..) => Err(format!("`{operator}` takes two numbers")),
        }
    }

    fn is_size(&self, item: &ExprValue) -> bool {
        match item {
            ExprValue::Text(name) => self.sizes.contains(&Dim::Named(name.clone())),
            item => matches!(item, ExprValue::Size(_)),
        }
    }

    /// Refuses a size with a name that no input has.
    pub fn check_known(&self, dim: &Dim) -> LineResult<()> {
        let known = Vec::from_iter(self.sizes.iter().map(Dim::to_string));
        match SizeExpr::from(dim).names().into_iter().find(|&x| !self.sizes.contains(&x.into())) {
            Some(name) => Err(unknown("size", name, known.iter().map(String::as_str))),
            None => Ok(()),
        }
    }

    fn call(&mut self, name: &str, arguments: Vec<Argument<'a>>) -> LineResult<ExprValue<'a>> {
        match (self.find(name), self.file.blocks.get(name), super::ops::find(name)) {
            (Some(ExprValue::Block(block)), ..) | (_, Some(block), _) => {
                self.enter(block, arguments)
            }
            (.., Some(op)) => call::run(self, name, op, arguments),
            _ => {
                let blocks = self.file.blocks.keys().map(String::as_str);
                Err(unknown("op or block", name, blocks.chain(super::ops::names().map(|x| x as _))))
            }
        }
    }

    /// Calls a block, and returns the value of its last line.
    pub fn enter(
        &mut self,
        block: &'a Block,
        arguments: Vec<Argument<'a>>,
    ) -> LineResult<ExprValue<'a>> {
        self.charge(BLOCK_STEPS)?;
        let callers = || self.frames.iter().filter_map(|frame| Some(&*frame.block?.name));
        if callers().any(|caller| caller == block.name) {
            let cycle = Vec::from_iter(callers().skip_while(|&caller| caller != block.name));
            let name = &block.name;
            return Err(format!(
                "block `{name}` includes itself: {} -> {name}",
                cycle.join(" -> ")
            ));
        }
        let parameters: Vec<_> = block.parameters.iter().map(String::as_str).collect();
        let given = call::bind(&block.name, &parameters, arguments)?;
        let names = parameters.iter().zip(given).map(|(&parameter, item)| {
            Ok((parameter, item.ok_or_else(|| call::missing(&block.name, &parameters, parameter))?))
        });
        self.frames.push(CallFrame {
            block: Some(block),
            line: None,
            names: names.collect::<LineResult<_>>()?,
        });
        let mut result = ExprValue::None;
        for line in &block.lines {
            result = self.on_line(line, Self::evaluate)?;
            self.frame().names.insert(&line.name, result.clone());
        }
        self.frames.pop();
        Ok(result)
    }

    /// Returns the frames in which names are looked up. A block sees its own names and those of the
    /// top level, but not its caller's.
    fn visible(&self) -> impl Iterator<Item = &CallFrame<'a>> {
        self.frames.last().into_iter().chain(self.frames.first())
    }

    fn find(&self, name: &str) -> Option<ExprValue<'a>> {
        match name {
            "none" => Some(ExprValue::None),
            "true" | "false" => Some(ExprValue::Flag(name == "true")),
            _ => (self.visible().find_map(|frame| frame.names.get(name).cloned()))
                .or_else(|| self.file.blocks.get(name).map(ExprValue::Block))
                .or_else(|| (name == "infinity").then_some(ExprValue::Number(f64::INFINITY)))
                .or_else(|| (name == "NaN").then_some(ExprValue::Number(f64::NAN))),
        }
    }

    /// Returns the message for a name that is unknown, is defined later, or is part of a cycle.
    fn undefined(&self, name: &str) -> String {
        let file = self.file;
        for frame in self.visible() {
            let top_level = || vec![&file.constants, &file.nodes, &file.outputs];
            let lines = frame.block.map_or_else(top_level, |block| vec![&block.lines]).into_iter();
            // Where an output repeats the name of a node, the node is meant.
            let later: HashMap<_, _> = (lines.flatten().rev().map(|line| (&*line.name, line)))
                .filter(|(name, _)| !frame.names.contains_key(name))
                .collect();
            let (Some(line), Some(current)) = (later.get(name), frame.line) else { continue };
            return match dependency_path(&later, name, &current.name) {
                Some(dependency_path) => {
                    format!("a cycle: {} -> {}", current.name, dependency_path)
                }
                None => format!("`{name}` is defined later, on line {}; move it up", line.number),
            };
        }
        let names = self.visible().flat_map(|frame| frame.names.keys().copied());
        unknown("name", name, names.chain(file.blocks.keys().map(String::as_str)))
    }

    /// Returns `item` as a node of the graph. A number becomes a tensor with no axes.
    pub fn tensor(&mut self, item: &ExprValue) -> LineResult<Value> {
        match item {
            ExprValue::Tensor(value) => Ok(*value),
            ExprValue::Number(_) => self.added(Ok(self.g.scalar(item.float()?))),
            _ => Err(item.is_not("a tensor")),
        }
    }

    pub fn type_of(&self, value: Value) -> LineResult<Type> {
        self.g.type_of(value).map_err(message)
    }

    pub fn apply(&mut self, op: Op, inputs: &[Value]) -> LineResult<Value> {
        let value = self.added(self.g.apply_named(&self.name(), op.clone(), inputs))?;
        if let Some(step) = self.step {
            let types =
                inputs.iter().map(|&input| self.type_of(input)).collect::<LineResult<Vec<_>>>()?;
            let picks_wanted = inputs.get(1) == Some(&step.wanted);
            row_check::check_rows_apart(&op, &types, &self.type_of(value)?, picks_wanted)?;
        }
        Ok(value)
    }

    /// Checks a new node against the limit on nodes. Every new node passes through here.
    pub fn added(&self, value: strata_core::Result<Value>) -> LineResult<Value> {
        match value.map_err(message)? {
            value if value.index() < MAX_NODES => Ok(value),
            _ => Err(format!("the graph is over the limit of {MAX_NODES} nodes")),
        }
    }

    /// Counts `steps` of work against the limit on evaluated expressions.
    pub fn charge(&mut self, steps: usize) -> LineResult<()> {
        self.steps += steps;
        match self.steps {
            ..=MAX_STEPS => Ok(()),
            _ => Err(format!("the graph expands past the limit of {MAX_STEPS} expressions")),
        }
    }

    /// Returns the name of the nodes that the current line adds, such as `h.3.up`.
    pub fn name(&self) -> String {
        self.path.join(".")
    }

    fn frame(&mut self) -> &mut CallFrame<'a> {
        let last = self.frames.len() - 1;
        &mut self.frames[last]
    }

    /// Makes an error that names the current line, its node, and the calls that led there.
    fn locate(&self, problem: &str) -> Error {
        let lines = self.frames.iter().rev().filter_map(|frame| frame.line);
        let mut places = lines.map(|line| format!("{}:{}", self.file.place, line.number));
        let place = places.next().unwrap_or_default();
        let callers: String = places.take(8).map(|at| format!("\n  called from {at}")).collect();
        Error::invalid(place, format!("node \"{}\": {problem}{callers}", self.name()))
    }
}

/// Returns the builder's complaint without the node's name, which [`Evaluator::locate`] adds.
pub(super) fn message(error: strata_core::Error) -> String {
    match error {
        strata_core::Error::Node { message, .. } => message,
        error => error.to_string(),
    }
}

/// Returns a shortest path from one line to another through the names that each reads.
fn dependency_path<'a>(
    lines: &HashMap<&'a str, &'a Line>,
    from: &'a str,
    to: &'a str,
) -> Option<String> {
    const MAX_SHOWN: usize = 8;
    let mut came_from = HashMap::from([(from, None)]);
    let mut queue = VecDeque::from([from]);
    while let Some(name) = queue.pop_front() {
        for next in lines.get(name).into_iter().flat_map(|line| line.expr.names()) {
            came_from.entry(next).or_insert_with(|| {
                queue.push_back(next);
                Some(name)
            });
        }
    }
    came_from.get(to)?;
    let mut dependency_path =
        Vec::from_iter(std::iter::successors(Some(to), |name| came_from[name]));
    dependency_path.reverse();
    if dependency_path.len() > MAX_SHOWN {
        dependency_path.splice(MAX_SHOWN - 2..dependency_path.len() - 1, ["..."]);
    }
    Some(dependency_path.join(" -> "))
}
