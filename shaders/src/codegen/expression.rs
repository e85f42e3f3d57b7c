//! Values and lvalues, with WGSL's meaning where C's differs.

use naga::{
    AddressSpace, BinaryOperator, Expression, Handle, Literal, MathFunction, Scalar, ScalarKind,
    Type, TypeInner, UnaryOperator,
};

use super::function::{ExprHandle, FunctionPrinter};
use super::types::{literal, member, qualifier, simple_name};
use super::{Printed, unprintable};

const COMPONENTS: [char; 4] = ['x', 'y', 'z', 'w'];

impl FunctionPrinter<'_> {
    /// Returns the C for a value: its variable if it has one, or else the whole expression.
    pub fn value(&mut self, value: ExprHandle) -> Printed {
        match self.named.get(&value) {
            Some(name) if name.is_empty() => {
                return unprintable(
                    "a value of a loop's body in its continuing block, past a continue",
                );
            }
            Some(name) => return Ok(name.clone()),
            None if self.ty(value).pointer_space().is_some() => {
                return Ok(format!("&{}", self.whole_lvalue(value)?));
            }
            None => self.pending_loads.retain(|&due| due != value),
        }
        Ok(match self.function.expressions[value] {
            Expression::Literal(x) => literal(x)?,
            Expression::Constant(constant) => match self.unit.constants.get(&constant) {
                Some(name) => name.clone(),
                None => self.constant(self.unit.module.constants[constant].init)?,
            },
            Expression::ZeroValue(ty) => self.zero(ty)?,
            Expression::FunctionArgument(index) => self.arguments[index as usize].clone(),
            Expression::Compose { ty, ref components } => self.compose(ty, components)?,
            Expression::Splat { value: x, .. } => {
                format!("{}({})", self.type_name(value)?, self.value(x)?)
            }
            Expression::Swizzle { size, vector, pattern } => {
                let vector = self.repeatable(vector)?;
                let parts = pattern.map(|i| format!("{vector}.{}", COMPONENTS[i as usize]));
                format!("{}({})", self.type_name(value)?, parts[..size as usize].join(", "))
            }
            Expression::Access { base, index } => match self.ty(base) {
                TypeInner::Vector { .. } => self.call("component", &[base, index])?,
                _ => format!("{}.at[{}]", self.operand(base)?, self.value(index)?),
            },
            Expression::AccessIndex { base, index } => {
                self.operand(base)? + &part(self.ty(base), index)
            }
            Expression::Load { pointer } => self.load(pointer)?,
            Expression::Unary { op, expr } => match op {
                UnaryOperator::Negate if self.is_signed(expr) => self.call("negate", &[expr])?,
                UnaryOperator::Negate => format!("-{}", self.operand(expr)?),
                UnaryOperator::LogicalNot => format!("!{}", self.operand(expr)?),
                UnaryOperator::BitwiseNot => format!("~{}", self.operand(expr)?),
            },
            Expression::Binary { op, left, right } => self.binary(value, op, left, right)?,
            Expression::Select { condition, accept, reject } => {
                self.call("select", &[reject, accept, condition])?
            }
            Expression::Relational { fun, argument } => self.call(&snake_case(fun), &[argument])?,
            Expression::Math { fun, arg, arg1, arg2, arg3 } => {
                let arguments: Vec<_> =
                    [Some(arg), arg1, arg2, arg3].into_iter().flatten().collect();
                self.math(fun, &arguments)?
            }
            // In OpenCL C, a vector's `true` is any integer but 0.
            Expression::As { expr, .. } if self.ty(expr).scalar() == Some(Scalar::BOOL) => {
                let ty = self.type_name(value)?;
                let which = self.value(expr)?;
                match self.ty(expr) {
                    TypeInner::Scalar(_) => format!("to_{ty}(({which}) ? 1 : 0)"),
                    _ => format!("wgsl_select({ty}(0), {ty}(1), {which})"),
                }
            }
            Expression::As { expr, target } => match self.packed_halves(expr)[..] {
                [a] if target == Scalar::F16 => format!("as_vec2h({})", self.value(a)?),
                [a, b] if target == Scalar::F16 => {
                    format!("as_vec4h(vec2u({}, {}))", self.value(a)?, self.value(b)?)
                }
                _ => format!("to_{}({})", self.type_name(value)?, self.value(expr)?),
            },
            Expression::Bitcast { expr, .. } => {
                format!("as_{}({})", self.type_name(value)?, self.value(expr)?)
            }
            Expression::CooperativeLoad { data, .. } => {
                format!("wgsl_load_{}({})", self.type_name(value)?, self.matrix_address(data)?)
            }
            Expression::CooperativeMultiplyAdd { a, b, c } => {
                self.call("multiply_add", &[a, b, c])?
            }
            ref other => return unprintable(other),
        })
    }

    pub fn values(&mut self, values: &[ExprHandle]) -> Printed<Vec<String>> {
        values.iter().map(|&value| self.value(value)).collect()
    }

    /// Returns the value, in brackets if an operator beside it could split it.
    pub fn operand(&mut self, value: ExprHandle) -> Printed {
        let code = self.value(value)?;
        let mut depth = 0;
        let has_operator = code.chars().any(|c| {
            depth += i32::from("([".contains(c)) - i32::from(")]".contains(c));
            depth == 0 && " -!~".contains(c)
        });
        Ok(if has_operator { format!("({code})") } else { code })
    }

    /// Returns a call of the prelude's `wgsl_{builtin}`.
    pub fn call(&mut self, builtin: &str, arguments: &[ExprHandle]) -> Printed {
        Ok(format!("wgsl_{builtin}({})", self.values(arguments)?.join(", ")))
    }

    pub fn zero(&self, ty: Handle<Type>) -> Printed {
        match self.unit.module.types[ty].inner {
            TypeInner::Scalar(scalar) => Literal::zero(scalar).map_or(unprintable(scalar), literal),
            _ => Ok(format!("ZERO({})", self.unit.types.name(ty)?)),
        }
    }

    /// Returns the C for one of the module's constant expressions, which naga has folded.
    pub fn constant(&self, value: ExprHandle) -> Printed {
        let module = self.unit.module;
        match module.global_expressions[value] {
            Expression::Literal(x) => literal(x),
            Expression::Constant(constant) => self.constant(module.constants[constant].init),
            Expression::ZeroValue(ty) => self.zero(ty),
            Expression::Splat { value: x, .. } => {
                let ty = simple_name(self.unit.info[value].inner_with(&module.types))?;
                Ok(format!("{ty}({})", self.constant(x)?))
            }
            Expression::Compose { ty, ref components } => {
                let all = &module.global_expressions;
                let parts = naga::proc::flatten_compose(ty, components, all, &module.types);
                self.construct(ty, parts.map(|x| self.constant(x)).collect::<Printed<_>>()?)
            }
            ref other => unprintable(other),
        }
    }

    fn compose(&mut self, ty: Handle<Type>, components: &[ExprHandle]) -> Printed {
        let is_vector = matches!(self.unit.module.types[ty].inner, TypeInner::Vector { .. });
        let mut parts = Vec::new();
        for &component in components {
            match *self.ty(component) {
                TypeInner::Vector { size, .. } if is_vector => {
                    let vector = self.repeatable(component)?;
                    parts.extend(
                        COMPONENTS[..size as usize].iter().map(|c| format!("{vector}.{c}")),
                    );
                }
                _ => parts.push(self.value(component)?),
            }
        }
        self.construct(ty, parts)
    }

    fn construct(&self, ty: Handle<Type>, parts: Vec<String>) -> Printed {
        let name = self.unit.types.name(ty)?;
        let parts = parts.join(", ");
        Ok(match self.unit.module.types[ty].inner {
            TypeInner::Vector { .. } => format!("{name}({parts})"),
            TypeInner::Array { .. } => format!("MAKE({name}, {{{parts}}})"),
            _ => format!("MAKE({name}, {parts})"),
        })
    }

    /// Returns C's operator where it means what WGSL's does, and a call of the prelude otherwise.
    fn binary(
        &mut self,
        whole: ExprHandle,
        op: BinaryOperator,
        left: ExprHandle,
        right: ExprHandle,
    ) -> Printed {
        use BinaryOperator::*;
        let kind = self.ty(left).scalar_kind();
        let is_bool = *self.ty(left) == TypeInner::Scalar(Scalar::BOOL);
        let is_plain = self.is_positive_constant(right);
        if let (Add, Some((name, a, b))) = (op, self.packed_dot(right)) {
            // The hardware adds for free, and compilers do not see it.
            return self.call(name, &[a, b, left]);
        }
        if let (Equal | NotEqual, Some(ScalarKind::Bool)) = (op, kind) {
            let symbol = if op == Equal { "==" } else { "!=" };
            return Ok(format!("!{} {symbol} !{}", self.operand(left)?, self.operand(right)?));
        }
        let symbol = match op {
            Add | Subtract | Multiply if self.is_signed(left) => None,
            Divide | Modulo if kind != Some(ScalarKind::Float) && !is_plain => None,
            Modulo if kind == Some(ScalarKind::Float) => None,
            ShiftLeft if self.is_signed(left) => None,
            ShiftLeft | ShiftRight if !is_plain => None,
            Add => Some("+"),
            Subtract => Some("-"),
            Multiply => Some("*"),
            Divide => Some("/"),
            Modulo => Some("%"),
            Equal => Some("=="),
            NotEqual => Some("!="),
            Less => Some("<"),
            LessEqual => Some("<="),
            Greater => Some(">"),
            GreaterEqual => Some(">="),
            And | LogicalAnd => Some(if is_bool { "&&" } else { "&" }),
            InclusiveOr | LogicalOr => Some(if is_bool { "||" } else { "|" }),
            ExclusiveOr => Some("^"),
            ShiftLeft => Some("<<"),
            ShiftRight => Some(">>"),
        };
        if let Some(symbol) = symbol {
            return Ok(format!("{} {symbol} {}", self.operand(left)?, self.operand(right)?));
        }
        let a = self.widened(left, whole)?;
        let b = self.widened(right, whole)?;
        Ok(format!("wgsl_{}({a}, {b})", snake_case(op)))
    }

    /// Returns a value, splatted if it is a scalar and `like` is a vector, so that built-ins need
    /// fewer forms.
    fn widened(&mut self, value: ExprHandle, like: ExprHandle) -> Printed {
        match (self.ty(value), self.ty(like)) {
            (TypeInner::Scalar(_), TypeInner::Vector { .. }) => {
                Ok(format!("{}({})", self.type_name(like)?, self.value(value)?))
            }
            _ => self.value(value),
        }
    }

    fn math(&mut self, fun: MathFunction, arguments: &[ExprHandle]) -> Printed {
        use MathFunction::*;
        let name = match fun {
            Dot4I8Packed => "dot4_i8".into(),
            Dot4U8Packed => "dot4_u8".into(),
            Pack2x16float | Unpack2x16float | Pack4xI8 | Pack4xU8 | Unpack4xI8 | Unpack4xU8 => {
                format!("{fun:?}").to_lowercase()
            }
            Abs | Min | Max | Clamp | Saturate | Sign | Fma | Dot | Ceil | Floor | Round
            | Trunc | Fract | Cos | Sin | Tanh | Exp | Exp2 | Log | Log2 | Pow | Sqrt
            | InverseSqrt | QuantizeToF16 | CountOneBits | CountLeadingZeros
            | CountTrailingZeros | FirstLeadingBit | FirstTrailingBit | ReverseBits
            | ExtractBits | InsertBits => snake_case(fun),
            other => return unprintable(other),
        };
        self.call(&name, arguments)
    }

    /// Returns a value's expression, unless it has already been assigned to a variable.
    fn unnamed(&self, value: ExprHandle) -> Option<&Expression> {
        (!self.named.contains_key(&value)).then(|| &self.function.expressions[value])
    }

    /// If a value is a dot product of packed bytes, returns the built-in that also adds to it, and
    /// its operands.
    fn packed_dot(&self, value: ExprHandle) -> Option<(&'static str, ExprHandle, ExprHandle)> {
        let &Expression::Math { fun, arg, arg1, .. } = self.unnamed(value)? else { return None };
        match fun {
            MathFunction::Dot4I8Packed => Some(("dot4_i8_add", arg, arg1?)),
            MathFunction::Dot4U8Packed => Some(("dot4_u8_add", arg, arg1?)),
            _ => None,
        }
    }

    /// Returns the words that a vector is wholly unpacked from. Converting it to f16 then needs no
    /// round trip through f32.
    fn packed_halves(&self, value: ExprHandle) -> Vec<ExprHandle> {
        let word = |&value: &ExprHandle| match self.unnamed(value)? {
            &Expression::Math { fun: MathFunction::Unpack2x16float, arg, .. } => Some(arg),
            _ => None,
        };
        let words = match self.unnamed(value) {
            Some(Expression::Compose { components, .. }) => components.iter().map(word).collect(),
            _ => word(&value).map(|word| vec![word]),
        };
        words.unwrap_or_default()
    }

    fn is_signed(&self, value: ExprHandle) -> bool {
        self.ty(value).scalar_kind() == Some(ScalarKind::Sint)
    }

    /// Returns whether a value is a positive integer constant. With one on the right, C's division
    /// is WGSL's. So is its shift, because naga refuses a constant shift of 32 or more.
    fn is_positive_constant(&self, value: ExprHandle) -> bool {
        let module = self.unit.module;
        let expression = match self.function.expressions[value] {
            Expression::Splat { value, .. } => return self.is_positive_constant(value),
            Expression::Constant(x) => &module.global_expressions[module.constants[x].init],
            ref other => other,
        };
        matches!(expression, Expression::Literal(Literal::U32(1..) | Literal::I32(1..)))
    }

    fn load(&mut self, pointer: ExprHandle) -> Printed {
        if let Expression::Access { base, index } = self.function.expressions[pointer]
            && self.ty(base).pointer_space() == Some(AddressSpace::Function)
            && let TypeInner::Vector { .. } = self.pointee(base)
        {
            // Taking its address would move the vector out of the registers.
            return Ok(format!("wgsl_component({}, {})", self.lvalue(base)?, self.value(index)?));
        }
        let place = self.whole_lvalue(pointer)?;
        Ok(if self.is_atomic(pointer) { format!("wgsl_atomic_load(&{place})") } else { place })
    }

    /// Returns an lvalue that is read, written or passed in one piece, which a bare array cannot be.
    pub fn whole_lvalue(&mut self, pointer: ExprHandle) -> Printed {
        match self.is_bare_array(pointer) {
            true => unprintable("a whole array in storage or workgroup memory"),
            false => self.lvalue(pointer),
        }
    }

    /// Returns what a pointer points to, in a form that C can assign to.
    pub fn lvalue(&mut self, pointer: ExprHandle) -> Printed {
        Ok(match self.function.expressions[pointer] {
            Expression::LocalVariable(local) => self.locals[local.index()].clone(),
            Expression::FunctionArgument(index) => format!("{}[0]", self.arguments[index as usize]),
            Expression::GlobalVariable(global) => {
                let is_uniform = self.ty(pointer).pointer_space() == Some(AddressSpace::Uniform);
                let first = if is_uniform || self.is_bare_array(pointer) { "" } else { "[0]" };
                format!("{}{first}", self.unit.globals[global.index()])
            }
            Expression::AccessIndex { base, index } if self.is_bare_array(base) => {
                format!("{}[{index}]", self.lvalue(base)?)
            }
            Expression::AccessIndex { base, index } => {
                self.lvalue(base)? + &part(&self.pointee(base), index)
            }
            Expression::Access { base, index } => {
                let place = self.lvalue(base)?;
                let index = self.value(index)?;
                match (self.pointee(base), self.ty(base).pointer_space()) {
                    (TypeInner::Vector { scalar, .. }, Some(space)) => {
                        let scalar = simple_name(&TypeInner::Scalar(scalar))?;
                        format!("(({}{scalar}*)&{place})[{index}]", qualifier(space))
                    }
                    _ if self.is_bare_array(base) => format!("{place}[{index}]"),
                    _ => format!("{place}.at[{index}]"),
                }
            }
            ref other => return unprintable(other),
        })
    }

    pub fn pointee(&self, pointer: ExprHandle) -> TypeInner {
        let pointer = self.ty(pointer);
        let base = pointer.pointer_base_type();
        base.as_ref().map_or(pointer, |base| base.inner_with(&self.unit.module.types)).clone()
    }

    pub fn is_atomic(&self, pointer: ExprHandle) -> bool {
        matches!(self.pointee(pointer), TypeInner::Atomic(_))
    }

    fn is_bare_array(&self, pointer: ExprHandle) -> bool {
        matches!(self.function.expressions[pointer],
            Expression::GlobalVariable(global) if self.unit.is_bare_array(global))
    }
}

/// Returns the suffix that selects a component, a member or an element.
fn part(of: &TypeInner, index: u32) -> String {
    match of {
        TypeInner::Vector { .. } => format!(".{}", COMPONENTS[index as usize]),
        TypeInner::Struct { .. } => format!(".{}", member(of, index)),
        _ => format!(".at[{index}]"),
    }
}

/// Returns a variant's name in snake case, such as `inverse_sqrt` for `InverseSqrt`.
pub(super) fn snake_case(variant: impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}
