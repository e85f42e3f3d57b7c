//! What turns the graph's output for one input into its embedding or its score.

/// The least length that a vector is divided by, as in PyTorch.
const MIN_NORM: f64 = 1e-12;

/// The kind of result that a model gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Head {
    /// A vector, which has a length of 1 if `normalizes` is set.
    Embedding { pooling: Pooling, normalizes: bool },
    /// A cross-encoder's score for a pair of texts.
    Score(Activation),
}

/// How the hidden states of an input's tokens become one vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pooling {
    Cls,
    Last,
    Max,
    Mean,
    /// The sum, over the square root of the number of tokens.
    MeanSqrtLen,
}

/// The function from a cross-encoder's logit to its score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Activation {
    Identity,
    Sigmoid,
    Tanh,
}

impl Pooling {
    /// Returns the vector for `rows`, which hold `hidden_size` values for each of one or more tokens.
    pub fn apply(self, rows: &[f32], hidden_size: usize, normalizes: bool) -> Vec<f32> {
        let tokens = (rows.len() / hidden_size) as f64;
        let pool = |index: usize| {
            let column = rows[index..].iter().step_by(hidden_size).map(|&x| f64::from(x));
            match self {
                Self::Cls => f64::from(rows[index]),
                Self::Last => f64::from(rows[rows.len() - hidden_size + index]),
                Self::Max => column.fold(f64::NEG_INFINITY, f64::max),
                Self::Mean => column.sum::<f64>() / tokens,
                Self::MeanSqrtLen => column.sum::<f64>() / tokens.sqrt(),
            }
        };
        let vector = Vec::from_iter((0..hidden_size).map(pool));
        let norm = vector.iter().map(|x| x * x).sum::<f64>().sqrt();
        let divisor = if normalizes { norm.max(MIN_NORM) } else { 1.0 };
        vector.into_iter().map(|x| (x / divisor) as f32).collect()
    }
}

impl Activation {
    pub fn apply(self, logit: f32) -> f32 {
        match self {
            Self::Identity => logit,
            Self::Sigmoid => (1.0 + (-logit).exp()).recip(),
            Self::Tanh => logit.tanh(),
        }
    }
}
