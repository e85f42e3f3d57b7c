//! Penalties for tokens that have already appeared.

/// The repetition penalty is transformers'; the other two are those of OpenAI's API.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides the positive logit, or multiplies the negative one, of each token in the prompt
    /// or the output.
    pub repetition: f32,
    /// Subtracted from the logit of each token in the output.
    pub presence: f32,
    /// Subtracted once for each time that a token is in the output.
    pub frequency: f32,
}

impl Penalties {
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, frequency: 0.0 };
}

/// The penalties of one sequence so far, with an entry for each logit.
pub(crate) struct Penalized {
    penalties: Penalties,
    counts: Vec<u32>,
    pub factors: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Penalized {
    pub fn new(penalties: Penalties, logits: usize, prompt: &[u32]) -> Self {
        let mut factors = vec![1.0; logits];
        prompt.iter().for_each(|&token| factors[token as usize] = penalties.repetition);
        Self { penalties, counts: vec![0; logits], factors, bias: vec![0.0; logits] }
    }

    pub fn push(&mut self, token: u32) {
        let (id, Penalties { repetition, presence, frequency }) = (token as usize, self.penalties);
        self.counts[id] += 1;
        self.factors[id] = repetition;
        self.bias[id] = -(presence + frequency * self.counts[id] as f32);
    }
}
