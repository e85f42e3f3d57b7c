//! Checks a GGUF on the Hub by its header, before its weights are downloaded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use strata_core::{Backing, DType, Storage, Tensor};
use tracing::subscriber::{NoSubscriber, with_default};

use crate::error::{Error, Result};
use crate::formats::folder::Folder;
use crate::formats::gguf::{self, GgufHeader};
use crate::formats::metadata::Metadata;
use crate::formats::weights::{WeightFormat, Weights};

/// A header does not state its length, so ever more of the file is fetched, from this much on.
const FIRST_BYTES: usize = 32 << 10;
const MAX_HEADER_BYTES: usize = 512 << 20;

/// Runs `check` on the model with placeholders for its tensors, unless `name` is on disk already.
/// Returns what `check` has made, unless it has failed for want of the true values.
pub(crate) fn judge<T>(
    folder: &mut Folder,
    name: &str,
    check: impl Fn(Metadata, Weights) -> Result<T>,
) -> Result<Option<T>> {
    if !folder.needs_download(name) {
        return Ok(None);
    }
    // Any warning will come again when the file itself is read.
    let check = |keys, weights| with_default(NoSubscriber::new(), || check(keys, weights));
    let place = format!("{}/{name}", folder.place);
    let no_weights = || Weights::new(&place, WeightFormat::Gguf);
    let values_were_read = Arc::new(AtomicBool::new(false));
    let (metadata, weights) = gguf::read_parts(name, no_weights(), |part, weights| {
        let place = format!("{}/{part}", folder.place);
        let mut start = Vec::new();
        let mut size = folder.peek(part, FIRST_BYTES, &mut start)?;
        // The architecture comes before the vocabulary, which takes megabytes.
        if let Some(architecture) = gguf::leading_architecture(&place, &start)
            && let Err(error @ (Error::Unsupported { .. } | Error::Encoder { .. })) =
                check(architecture, no_weights())
        {
            return Err(error);
        }
        let header = loop {
            let has_more = start.len() < size.min(MAX_HEADER_BYTES);
            match GgufHeader::parse(&place, &start) {
                Err(error) if has_more && gguf::is_cut_off(&error) => {
                    size = folder.peek(part, 4 * start.len(), &mut start)?;
                }
                header => break header?,
            }
        };
        header.add_tensors(size, weights, |spec, _| {
            let was_read = values_were_read.clone();
            let (dtype, size) = (spec.dtype, spec.bytes());
            let values = Placeholder { dtype, size, bytes: OnceLock::new(), was_read };
            Ok(Tensor::view(spec, Arc::new(values), 0)?)
        })
    })?;
    match check(metadata, weights) {
        // The true values may well pass.
        Err(_) if values_were_read.load(Ordering::Relaxed) => Ok(None),
        result => result.map(Some),
    }
}

/// Stands in for a tensor's bytes, which are made only if they are read. Floats are ones, so that
/// they pass as scales and divisors. All else is zeros.
struct Placeholder {
    dtype: DType,
    size: usize,
    bytes: OnceLock<Vec<u8>>,
    was_read: Arc<AtomicBool>,
}

impl Storage for Placeholder {
    fn bytes(&self) -> &[u8] {
        self.was_read.store(true, Ordering::Relaxed);
        self.bytes.get_or_init(|| match self.dtype {
            DType::F32 => 1_f32.to_le_bytes().repeat(self.size / 4),
            DType::F16 => 0x3c00_u16.to_le_bytes().repeat(self.size / 2),
            DType::BF16 => 0x3f80_u16.to_le_bytes().repeat(self.size / 2),
            _ => vec![0; self.size],
        })
    }

    fn size(&self) -> usize {
        self.size
    }

    fn backing(&self) -> Backing {
        Backing::File
    }
}
