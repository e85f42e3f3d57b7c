//! The checks that a device computes what the graph means.
//!
//! - [`reference`](mod@reference) is a plain scalar interpreter, which defines the right result.
//! - [`gate`] compares each kernel and each recording with it at load time, on the user's device.
//! - [`conformance`] is the test suite that a backend has to pass, with no model.
//!
//! They share the error measures and tolerances in [`compare`], and the seeded tensors in
//! [`random`].

pub mod compare;
pub mod conformance;
pub(crate) mod gate;
pub mod random;
pub mod reference;
