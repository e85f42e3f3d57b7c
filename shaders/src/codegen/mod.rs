//! Prints a WGSL kernel as C, for the vendors' own compilers.
//!
//! [`print()`] has naga parse and validate the shader, and then walks naga's IR. `source`
//! assembles the text, and `module` holds the declarations that functions share. `function`,
//! `statement` and `expression` print a body. `types` and `names` spell types and identifiers, and
//! `waits` finds where a kernel must wait for the one before it.
//!
//! The printed code is the same in every dialect: the C that C++ and OpenCL C have in common.
//! What differs is the prelude, which defines these names:
//!
//! | | |
//! |---|---|
//! | types | `u32`, `i32`, `f32`, `f16`; `vec4f` and so on, with `u`, `i`, `f`, `h` and `b` |
//! | values | `vec4f(x)`, `vec4f(x, y, z, w)`, `MAKE(T, members)`, `ZERO(T)` |
//! | conversions | `to_T(x)` keeps the value and saturates, `as_T(x)` keeps the bits |
//! | declarations | `KERNEL(x, y, z)`, `FUNCTION`, `CONSTANT`, `WORKGROUP_ARRAY(T, name, len)` |
//! | address spaces | `STORAGE`, `WORKGROUP` |
//! | bindings | `INPUT(T)`, `OUTPUT(T)` if never read, `UPDATED(T)` |
//! | matrices | `matrix_a`, `matrix_b`, `matrix_c` |
//! | built-ins | `wgsl_max`, `wgsl_workgroup_id`, `wgsl_load_matrix_a` and so on |
//!
//! For CUDA, a function whose name starts with `native_` is not printed: it is the prelude's function
//! of that name, less any number at its end.
//!
//! Subgroup operations need every thread of the subgroup. Workgroup memory is not zeroed.

mod expression;
mod function;
mod module;
mod names;
mod source;
mod statement;
mod types;
mod waits;

use strata_core::{Error, Result};

use crate::plan::Shader;

/// The name of a WGSL construct that the printer cannot express in C.
struct Unprintable(String);

/// A piece of C, or the reason why there is none.
type Printed<T = String> = std::result::Result<T, Unprintable>;

fn unprintable<T>(what: impl std::fmt::Debug) -> Printed<T> {
    Err(Unprintable(format!("{what:?}").replace('"', "")))
}

/// A vendor's variant of C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    Cuda,
    Hip,
    /// For Intel GPUs, with the subgroup size that kernels ask for.
    OpenCl {
        subgroup: usize,
    },
}

impl Dialect {
    /// Returns the definitions that go before a kernel's own code.
    fn prelude(self, has_matrices: bool, has_warpgroups: bool) -> String {
        let in_cpp = |vendor| {
            [include_str!("prelude/vectors.h"), vendor, include_str!("prelude/builtins.h")]
        };
        match self {
            Self::Cuda => {
                let hopper = if has_warpgroups { include_str!("prelude/hopper.h") } else { "" };
                in_cpp(include_str!("prelude/cuda.h")).join("\n") + hopper
            }
            Self::Hip => in_cpp(include_str!("prelude/hip.h")).join("\n"),
            Self::OpenCl { subgroup } => {
                let base = include_str!("prelude/opencl.h");
                let xmx = if has_matrices { include_str!("prelude/xmx.h") } else { "" };
                format!("#define WGSL_LANES {subgroup}\n{base}\n{xmx}")
            }
        }
    }

    /// Returns the most workgroup memory that a kernel may declare statically. More must be requested
    /// at launch, and is divided by `WORKGROUP_SLICE`.
    fn max_static_bytes(self) -> u32 {
        if self == Self::Cuda { 48 << 10 } else { u32::MAX }
    }
}

/// A kernel as C. It takes a pointer for each storage binding, then each uniform by value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CSource {
    /// The whole source, with its prelude.
    pub text: String,
    /// The name of its function.
    pub entry: String,
    /// The number of threads in a workgroup, along each axis.
    pub workgroup: [u32; 3],
    /// The workgroup memory that a launch must ask for.
    pub launch_bytes: u32,
}

/// Translates a shader to C.
///
/// `weights` lists the bindings that no kernel writes, which may be read while earlier kernels run.
pub fn print(shader: &Shader, weights: &[u32], dialect: Dialect) -> Result<CSource> {
    let name = shader.name;
    let broken = |why: String| Error::Internal(format!("kernel {name} is broken: {why}"));
    let (module, info) = shader.parse().map_err(broken)?;
    source::print(&module, &info, name, weights, dialect).map_err(|Unprintable(what)| {
        Error::Unsupported(format!("kernel {name} uses {what}, which cannot be printed as C"))
    })
}
