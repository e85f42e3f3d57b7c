//! Types, their layout, and literals.

use std::collections::HashMap;

use naga::{
    AddressSpace, ArraySize, CooperativeRole, CooperativeSize, Handle, Literal, Module, Scalar,
    StorageAccess, Type, TypeInner,
};

use super::names::Identifiers;
use super::{Printed, unprintable};

/// The C names of a module's types.
pub(super) struct TypeNames<'a> {
    module: &'a Module,
    /// The names of structs. Arrays are wrapped in structs, since C cannot pass or assign them bare.
    structs: HashMap<Handle<Type>, String>,
}

impl<'a> TypeNames<'a> {
    pub fn new(module: &'a Module, names: &mut Identifiers) -> Self {
        let named = module.types.iter().filter_map(|(handle, ty)| match ty.inner {
            TypeInner::Struct { .. } => Some((handle, names.fresh(ty.name.as_deref()?))),
            TypeInner::Array { size: ArraySize::Constant(len), .. } => {
                Some((handle, names.fresh(&format!("Array{len}"))))
            }
            _ => None,
        });
        Self { module, structs: named.collect() }
    }

    /// Returns a `typedef` for each struct and array.
    pub fn definitions(&self) -> Printed {
        let mut text = String::new();
        for (handle, ty) in self.module.types.iter() {
            let Some(name) = self.structs.get(&handle) else { continue };
            let members = match &ty.inner {
                TypeInner::Struct { members, .. } => (0..)
                    .zip(members)
                    .map(|(i, x)| Ok(format!("{} {}; ", self.name(x.ty)?, member(&ty.inner, i))))
                    .collect::<Printed>()?,
                _ => {
                    let (element, len) = self.elements(handle);
                    format!("{} at[{len}]; ", self.name(element)?)
                }
            };
            text += &format!("typedef struct {{ {members}}} {name};\n");
        }
        Ok(text)
    }

    pub fn name(&self, ty: Handle<Type>) -> Printed {
        match (self.structs.get(&ty), &self.module.types[ty].inner) {
            (Some(name), _) => Ok(name.clone()),
            (None, &TypeInner::Pointer { base, space }) => {
                Ok(format!("{}{}*", qualifier(space), self.name(base)?))
            }
            (None, inner) => simple_name(inner),
        }
    }

    /// Returns an array's element type and length. Anything else counts as an array of one.
    pub fn elements(&self, ty: Handle<Type>) -> (Handle<Type>, u32) {
        match self.module.types[ty].inner {
            TypeInner::Array { base, size: ArraySize::Constant(len), .. } => (base, len.get()),
            TypeInner::Array { base, .. } => (base, 1),
            _ => (ty, 1),
        }
    }

    /// Returns a type's size and alignment in C. It fails if WGSL would put a member elsewhere.
    pub fn layout(&self, ty: Handle<Type>) -> Printed<[u32; 2]> {
        let Type { name, inner } = &self.module.types[ty];
        match inner {
            TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => Ok([scalar.width.into(); 2]),
            &TypeInner::Vector { size, scalar } => {
                Ok([u32::from(size).next_power_of_two() * u32::from(scalar.width); 2])
            }
            TypeInner::Array { .. } => {
                let (element, len) = self.elements(ty);
                self.layout(element).map(|[size, alignment]| [size * len, alignment])
            }
            TypeInner::Struct { members, span } => {
                let mut end = 0_u32;
                let mut widest = 1;
                let mut agrees = true;
                for member in members {
                    let [size, alignment] = self.layout(member.ty)?;
                    agrees &= end.next_multiple_of(alignment) == member.offset;
                    end = member.offset + size;
                    widest = widest.max(alignment);
                }
                match agrees && end.next_multiple_of(widest) == *span {
                    true => Ok([*span, widest]),
                    false => {
                        unprintable(format!("the layout of {}", name.as_deref().unwrap_or("?")))
                    }
                }
            }
            other => unprintable(other),
        }
    }
}

/// Returns the name of a scalar, a vector or a cooperative matrix.
pub(super) fn simple_name(inner: &TypeInner) -> Printed {
    use CooperativeRole::{A, B, C};
    use CooperativeSize::Sixteen;
    match *inner {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => Ok(spelling(scalar)?.0.into()),
        TypeInner::Vector { size, scalar } => {
            Ok(format!("vec{}{}", u8::from(size), spelling(scalar)?.1))
        }
        TypeInner::CooperativeMatrix { columns: Sixteen, rows: Sixteen, scalar, role } => {
            match (role, scalar) {
                (A, Scalar::F16) => Ok("matrix_a".into()),
                (B, Scalar::F16) => Ok("matrix_b".into()),
                (C, Scalar::F32) => Ok("matrix_c".into()),
                _ => unprintable(inner),
            }
        }
        _ => unprintable(inner),
    }
}

/// Returns a scalar's name, and the letter that ends the names of its vectors.
fn spelling(scalar: Scalar) -> Printed<(&'static str, char)> {
    match scalar {
        Scalar::U32 => Ok(("u32", 'u')),
        Scalar::I32 => Ok(("i32", 'i')),
        Scalar::F32 => Ok(("f32", 'f')),
        Scalar::F16 => Ok(("f16", 'h')),
        Scalar::BOOL => Ok(("bool", 'b')),
        other => unprintable(other),
    }
}

/// Returns the qualifiers that go before the type that a pointer points to.
pub(super) fn qualifier(space: AddressSpace) -> &'static str {
    match space {
        AddressSpace::Storage { access } if access.contains(StorageAccess::STORE) => "STORAGE ",
        AddressSpace::Storage { .. } => "STORAGE const ",
        AddressSpace::WorkGroup => "WORKGROUP ",
        _ => "",
    }
}

/// Returns the name of a struct's member.
pub(super) fn member(of: &TypeInner, index: u32) -> String {
    let TypeInner::Struct { members, .. } = of else { return String::new() };
    let mut names = Identifiers::new();
    let members = members.iter().map(|x| names.fresh(x.name.as_deref().unwrap_or("member")));
    members.take(index as usize + 1).last().unwrap_or_default()
}

pub(super) fn literal(literal: Literal) -> Printed {
    Ok(match literal {
        Literal::Bool(x) => x.to_string(),
        Literal::U32(x) if x > 1 << 20 => format!("{x:#x}u"),
        Literal::U32(x) => format!("{x}u"),
        Literal::I32(i32::MIN) => "-2147483647 - 1".into(),
        Literal::I32(x) => x.to_string(),
        Literal::F32(x) => format!("{x:?}f"),
        Literal::F16(x) => format!("to_f16({:?}f)", x.to_f32()),
        other => return unprintable(other),
    })
}
