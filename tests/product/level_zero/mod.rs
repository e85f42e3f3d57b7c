//! The Level Zero backend without a GPU: on a stand-in driver, in Intel's compiler, and on Intel's
//! own driver. `docs/backends.md` says what they need.

mod intel;
pub mod rig;
mod stand_in;
