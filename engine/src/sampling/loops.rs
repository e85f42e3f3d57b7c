//! Detects output that keeps repeating itself.

const MAX_PERIOD: usize = 512;
/// The fewest repeats that count as a loop. Lists and tables repeat a little on purpose.
const MIN_REPEATS: usize = 4;
/// The fewest tokens, over all repeats, that count as a loop.
const MIN_TOKENS: usize = 96;

/// A run of tokens that the output repeats exactly, again and again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loop {
    /// The position where the first repeat starts, counting the prompt.
    pub position: usize,
    /// The number of tokens in one repeat.
    pub period: usize,
}

/// Watches one request's output for a [`Loop`].
pub(crate) struct LoopDetector {
    start: usize,
    tokens: Vec<u32>,
    /// For each period less one, how many of the latest tokens equal the one a period earlier.
    matches: [usize; MAX_PERIOD],
}

impl LoopDetector {
    /// Makes a detector whose first token will be at position `start`.
    pub fn new(start: usize) -> Self {
        Self { start, tokens: Vec::new(), matches: [0; MAX_PERIOD] }
    }

    /// Adds a token, and returns the loop that the output now ends in, if any.
    pub fn push(&mut self, token: u32) -> Option<Loop> {
        for (matches, &earlier) in self.matches.iter_mut().zip(self.tokens.iter().rev()) {
            *matches = if earlier == token { *matches + 1 } else { 0 };
        }
        self.tokens.push(token);
        let end = self.start + self.tokens.len();
        (1..).zip(&self.matches).find_map(|(period, matches)| {
            let len = matches + period;
            (len >= MIN_TOKENS.max(MIN_REPEATS * period))
                .then(|| Loop { position: end - len, period })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_loop(tokens: impl Iterator<Item = u32>) -> Option<(usize, Loop)> {
        let mut detector = LoopDetector::new(10);
        (1..).zip(tokens).find_map(|(count, token)| Some((count, detector.push(token)?)))
    }

    #[test]
    fn a_loop_is_found_where_it_starts() {
        let looping = |period| first_loop((1000..1020).chain((0..period).cycle().take(3000)));
        assert_eq!(looping(1), Some((20 + 96, Loop { position: 30, period: 1 })));
        assert_eq!(looping(7), Some((20 + 96, Loop { position: 30, period: 7 })));
        assert_eq!(looping(512), Some((20 + 2048, Loop { position: 30, period: 512 })));
    }

    #[test]
    fn a_numbered_list_and_a_refrain_are_no_loops() {
        assert_eq!(first_loop((10..500).flat_map(|item| [1, 2, 3, item, 4, 5])), None);
        assert_eq!(first_loop((0..100).cycle().take(399)), None);
    }
}
