//! The host's part in choosing a token.

pub(crate) mod loops;
pub(crate) mod penalties;
pub(crate) mod sampler;
