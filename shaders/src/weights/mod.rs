//! How weights are stored on a device.
//!
//! A file stores a quantized matrix as rows of blocks, whose fields are not aligned for a GPU. The
//! `repack` kernel rearranges them once, at load time. A [`DeviceFormat`] lists the planes into which
//! one block format is split, and a [`WeightLayout`] gives the addresses of one matrix in that
//! format. The IQ formats also look values up in [`codebooks()`].

mod codebooks;
mod format;
mod layout;

pub use codebooks::codebooks;
pub(crate) use format::DeviceFormat;
pub(crate) use layout::LayoutParams;
pub use layout::WeightLayout;
