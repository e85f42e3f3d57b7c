//! The ids under which the KV cache knows the positions of an image.

use sha2::{Digest, Sha256};
use strata_models::{ImageSpan, Vision};

/// Every key has this bit, and no token id does.
const IMAGE_BIT: u32 = 1 << 31;

pub(crate) fn is_image_key(id: u32) -> bool {
    id & IMAGE_BIT != 0
}

/// Returns an endless list of keys for a span's positions. Each holds 31 more bits of a hash of the
/// file, the tile and the settings.
pub(super) fn of(vision: &Vision, span: &ImageSpan) -> impl Iterator<Item = u32> {
    let hasher = Sha256::new_with_prefix(span.image.digest())
        .chain_update((span.tile as u64).to_le_bytes())
        .chain_update(vision.settings());
    (0_u64..).flat_map(move |counter| {
        let digest = hasher.clone().chain_update(counter.to_le_bytes()).finalize();
        bytemuck::pod_read_unaligned::<[u32; 8]>(&digest).map(|word| word | IMAGE_BIT)
    })
}
