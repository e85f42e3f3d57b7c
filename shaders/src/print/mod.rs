//! Prints a WGSL kernel as C, for the vendors' own compilers.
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
//! A function whose name starts with `native_` is not printed: it is the prelude's function of that
//! name, less any number at its end.
//!
//! Subgroup operations need every thread of the subgroup. Workgroup memory is not zeroed.

mod expression;
mod function;
mod module;
mod names;
mod statement;
mod types;
mod waits;

use naga::valid::{Capabilities, ValidationFlags, Validator};
use strata_core::{Error, Result};

use crate::Shader;

/// What the printer has no C for, by name.
struct Refusal(String);

type Printed<T = String> = std::result::Result<T, Refusal>;

fn refuse<T>(what: impl std::fmt::Debug) -> Printed<T> {
    Err(Refusal(format!("{what:?}").replace('"', "")))
}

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
    fn prelude(self, has_matrices: bool, has_natives: bool) -> String {
        let in_cpp = |vendor| {
            [include_str!("prelude/vectors.h"), vendor, include_str!("prelude/builtins.h")]
        };
        match self {
            Self::Cuda => {
                let hopper = if has_natives { include_str!("prelude/hopper.h") } else { "" };
                in_cpp(include_str!("prelude/cuda.h")).join("\n") + hopper
            }
            Self::Hip => in_cpp(include_str!("prelude/hip.h")).join("\n"),
            Self::OpenCl { subgroup } => {
                let [base, xmx] = [include_str!("prelude/opencl.h"), include_str!("prelude/xmx.h")];
                format!(
                    "#define WGSL_LANES {subgroup}\n{base}\n{}",
                    if has_matrices { xmx } else { "" }
                )
            }
        }
    }

    /// Past this, workgroup memory is asked for at launch and cut up by `WORKGROUP_SLICE`.
    fn most_declared_bytes(self) -> u32 {
        if self == Self::Cuda { 48 << 10 } else { u32::MAX }
    }
}

/// A kernel as C. It takes a pointer for each storage binding, then each uniform by value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    pub text: String,
    /// The name of its function.
    pub entry: String,
    pub workgroup: [u32; 3],
    /// The workgroup memory that a launch must ask for.
    pub launch_bytes: u32,
}

/// `fixed` lists the bindings that no kernel writes, which may be read while earlier kernels run.
pub fn print(shader: &Shader, fixed: &[u32], dialect: Dialect) -> Result<Source> {
    let Shader { name, source } = shader;
    let broken = |why: String| Error::Unsupported(format!("kernel {name} is broken: {why}"));
    let module = naga::front::wgsl::parse_str(source);
    let module = module.map_err(|error| broken(error.emit_to_string(source)))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.map_err(|error| broken(error.emit_to_string(source)))?;
    module::print(&module, &info, name, fixed, dialect).map_err(|Refusal(what)| {
        Error::Unsupported(format!("kernel {name} uses {what}, which cannot be printed as C"))
    })
}
