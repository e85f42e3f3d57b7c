//! The ops on batches of images and sequences.
//!
//! [`gemm`] runs batched products and convolutions, a [`panel`] at a time, and ends each row with
//! an [`epilogue`]. [`winograd`] takes over the convolutions of 3 by 3 that are large enough.
//! [`windows`] finds the pixels that a window sees, and has the kernels that need no product.
//! [`attention`] attends within each sequence of a batch.

pub(super) mod attention;
mod epilogue;
pub(super) mod gemm;
mod panel;
pub(super) mod windows;
pub(super) mod winograd;
