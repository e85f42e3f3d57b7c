//! What [`crate::Op::Sample`] and [`crate::Op::EditLogits`] compute.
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

    /// Encodes a row of settings: the four fields in order, the two words of the key, and an
    /// [`Edits::header`] that changes nothing.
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

/// The logit of a token that a mask bans. It is finite, so that the sampler accepts the row.
pub const BANNED: f32 = -3e38;

/// The first word of a row of settings that holds an [`Edits::header`].
pub const HEADER_START: usize = 6;

/// The bit of a word that holds a flag beside a count or an id.
const FLAG: u32 = 1 << 31;

/// A change to the logit of one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edit {
    pub id: u32,
    /// Whether the repetition penalty applies to it.
    pub is_repeated: bool,
    /// What is added to it after that.
    pub offset: f32,
}

/// The penalties, the bias and the mask for one row of logits. They leave a NaN or an infinity as
/// it is, so that it is still detected.
#[derive(Clone, Debug, PartialEq)]
pub struct Edits {
    /// Divides a repeated token's logit if that is positive, and otherwise multiplies it.
    pub repetition: f32,
    /// Of several entries with the same id, the last one counts.
    pub entries: Vec<Edit>,
    /// A bit for each logit, from the low bit of the first word on. A 0 makes it [`BANNED`].
    pub mask: Option<Vec<u32>>,
}

impl Edits {
    /// Returns the length of a row of edits that holds that many `entries` and a mask for `len`
    /// logits.
    pub fn row_len(len: usize, entries: usize) -> usize {
        2 * entries + len.div_ceil(32)
    }

    /// Returns how many entries a row of `row_len` words holds beside a mask for `len` logits.
    pub fn capacity(len: usize, row_len: usize) -> usize {
        (row_len - len.div_ceil(32)) / 2
    }

    /// Encodes the last two words of a row of settings: the number of entries, whose top bit says
    /// that there is a mask, and the repetition penalty.
    pub fn header(&self) -> [u32; 2] {
        let flag = if self.mask.is_some() { FLAG } else { 0 };
        [self.entries.len() as u32 | flag, self.repetition.to_bits()]
    }

    /// Encodes the start of a row of edits: the entries, and then the mask. An entry is its id, whose
    /// top bit says that it is repeated, and its offset.
    pub fn words(&self) -> Vec<u32> {
        let entries = self.entries.iter().flat_map(|edit| {
            [edit.id | if edit.is_repeated { FLAG } else { 0 }, edit.offset.to_bits()]
        });
        entries.chain(self.mask.iter().flatten().copied()).collect()
    }

    /// Decodes the edits for `len` logits. A count past the row's capacity stands for that capacity.
    pub fn from_words(settings: &[u32; SETTINGS_WORDS], row: &[u32], len: usize) -> Self {
        let [.., first, repetition] = *settings;
        let count = ((first & !FLAG) as usize).min(Self::capacity(len, row.len()));
        let (entries, rest) = row.split_at(2 * count);
        let entries = entries.as_chunks().0.iter().map(|&[id, offset]| Edit {
            id: id & !FLAG,
            is_repeated: id & FLAG != 0,
            offset: f32::from_bits(offset),
        });
        Self {
            repetition: f32::from_bits(repetition),
            entries: entries.collect(),
            mask: (first & FLAG != 0).then(|| rest[..len.div_ceil(32)].to_vec()),
        }
    }

    /// Returns whether the mask, if there is one, allows a token.
    pub fn allows(&self, id: usize) -> bool {
        self.mask.as_ref().is_none_or(|mask| mask[id / 32] >> (id % 32) & 1 == 1)
    }

    /// Writes the edited `logits` to `output`, with `banned` for the tokens that the mask bans.
    pub fn apply(&self, logits: &[f32], output: &mut [f32], banned: f32) {
        output.copy_from_slice(logits);
        for edit in &self.entries {
            let Some(&logit) = logits.get(edit.id as usize) else { continue };
            let penalized = match edit.is_repeated {
                true if logit < 0.0 => logit * self.repetition,
                true => logit / self.repetition,
                false => logit,
            };
            output[edit.id as usize] = penalized + edit.offset;
        }
        for (logits, word) in output.chunks_mut(32).zip(self.mask.iter().flatten()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 0 && logit.is_finite() { banned } else { *logit };
            }
        }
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
