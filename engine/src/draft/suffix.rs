//! Finds where the latest tokens have occurred before, to guess that the same will follow.

use std::collections::HashMap;

/// How many earlier places with the same last two tokens are compared.
const CANDIDATES: usize = 16;
/// A match this long is as good as any.
const LONG: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Match {
    /// The position of the token that followed then.
    pub next: usize,
    pub len: usize,
}

#[derive(Default)]
pub(super) struct Suffixes {
    /// For each pair of tokens, where it last ended.
    latest: HashMap<[u32; 2], usize>,
    /// For each end of a pair, the one before it with the same tokens.
    earlier: Vec<Option<usize>>,
    pub found: Option<Match>,
}

impl Suffixes {
    /// `tokens` are those of the last call, and more.
    pub fn update(&mut self, tokens: &[u32]) {
        for end in self.earlier.len()..=tokens.len() {
            let pair = tokens[..end].last_chunk();
            self.earlier.push(pair.and_then(|&pair| self.latest.insert(pair, end)));
        }
        let ends = std::iter::successors(self.earlier[tokens.len()], |&end| self.earlier[end]);
        let going_on = self.found.map(|found| found.next + 1);
        let matches = going_on.into_iter().chain(ends.take(CANDIDATES)).map(|next| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
            Match { next, len: pairs.take(LONG).take_while(|(a, b)| a == b).count() }
        });
        self.found = matches.filter(|found| found.len >= 2).min_by_key(|found| LONG - found.len);
    }

    /// A match that runs into the present goes round again.
    pub fn guess(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        let followed = self.found.map_or(&[][..], |found| &tokens[found.next..]);
        followed.iter().copied().cycle().take(count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(tokens: &[u32]) -> Vec<u32> {
        let mut suffixes = Suffixes::default();
        suffixes.update(tokens);
        suffixes.guess(tokens, 3)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guess(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3]), [4, 5, 9]);
        assert_eq!(guess(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 8, 2, 3]), [6, 7, 8]);
        assert_eq!(guess(&[5, 1, 2, 1, 2]), [1, 2, 1]);
        assert!(guess(&[1, 2, 3, 2]).is_empty() && guess(&[1]).is_empty());
    }
}
