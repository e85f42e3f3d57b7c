//! The parameters with which a kernel decodes weights.

use serde::Serialize;

use crate::builder::{BufferName, DispatchBuilder};
use crate::plan::Binding;
use crate::weights::{DeviceFormat, LayoutParams, WeightLayout};

/// The parameters of `lib/formats.wgsl`, which defines the decode function of each format.
#[derive(Serialize)]
pub(super) struct FormatsParams {
    /// The formats that the kernel reads, each once.
    formats: Vec<DeviceFormat>,
    /// The device's codebooks, if one of the formats uses them.
    codebooks: Option<BufferName>,
}

impl FormatsParams {
    pub fn bind(
        dispatch: &mut DispatchBuilder,
        all: impl IntoIterator<Item = DeviceFormat>,
    ) -> Self {
        let mut formats = Vec::new();
        for format in all {
            if !formats.contains(&format) {
                formats.push(format);
            }
        }
        let has_codebook = formats.iter().any(|format| format.codebook.is_some());
        let codebooks = has_codebook.then(|| dispatch.read("codebooks", Binding::CODEBOOKS, "u32"));
        Self { formats, codebooks }
    }
}

/// One slab of a weight, as the `weight_reader` macro takes it.
#[derive(Serialize)]
pub(super) struct WeightParams {
    /// The slab's buffer.
    name: BufferName,
    /// The addresses within it.
    #[serde(flatten)]
    layout: LayoutParams,
}

impl WeightParams {
    pub fn bind(
        dispatch: &mut DispatchBuilder,
        layout: &WeightLayout,
        buffer: usize,
        slab: usize,
    ) -> Self {
        Self { name: dispatch.weight(buffer, slab), layout: layout.params() }
    }
}
