//! What [`crate::Op::Sample`] computes.
//!
//! With a temperature of 0 the result is the first highest logit. Otherwise logits are divided
//! by the temperature and cut by top-k, then top-p over what is left, then min-p, as in
//! transformers; logits equal to the lowest one kept are kept too. The result is the kept id
//! with the highest logit plus Gumbel noise. The noise depends only on the seed, the position
//! and the id, so no state is carried between steps.

/// The result for a row that holds a NaN or an infinity. It is never a token.
pub const NON_FINITE: u32 = u32::MAX;

/// The length of one row of settings.
pub const SETTINGS_WORDS: usize = 8;

/// The sampler's settings for one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    /// How many of the highest logits are kept. 0 keeps all.
    pub top_k: u32,
    /// The share of the probability that is kept. 1 keeps all.
    pub top_p: f32,
    /// The least probability that is kept, as a share of the highest. 0 keeps all.
    pub min_p: f32,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

    /// Encodes a row of settings: the four fields in order, the two words of the key, and two
    /// unused.
    pub fn words(&self, seed: u64, position: u32) -> [u32; SETTINGS_WORDS] {
        let (low, high) = (seed as u32, (seed >> 32) as u32);
        let first = mix(mix(mix(low) ^ high).wrapping_add(position));
        let second = mix(mix(mix(!high) ^ position).wrapping_add(low));
        let [temperature, top_p, min_p] =
            [self.temperature, self.top_p, self.min_p].map(f32::to_bits);
        [temperature, self.top_k, top_p, min_p, first, second, 0, 0]
    }

    /// Decodes the settings and the random key in a row.
    pub fn from_words(words: &[u32; SETTINGS_WORDS]) -> (Self, [u32; 2]) {
        let [temperature, top_p, min_p] = [words[0], words[2], words[3]].map(f32::from_bits);
        (Self { temperature, top_k: words[1], top_p, min_p }, [words[4], words[5]])
    }
}

/// Returns an id's random bits. With `v = (bits + 0.5) / 2^32`, its noise is `-ln(-ln(1 - v))`.
pub fn random_bits(key: [u32; 2], id: u32) -> u32 {
    mix(mix(id ^ key[0]).wrapping_add(key[1]))
}

/// Applies MurmurHash3's finalizer.
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}
