//! Finds where the latest tokens have occurred before, to guess that the same will follow.

use std::collections::HashMap;

/// How many earlier places with the same last two tokens are compared.
const CANDIDATES: usize = 16;
/// A match this long is as good as any.
const LONG: usize = 32;
/// Where a match this long breaks, a copy has likely been edited. One that takes it up again counts
/// as this much longer...
const COPY: usize = 8;
/// ...if it does so within this many tokens, of both the copy and the original.
const EDIT: usize = 32;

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
    /// The positions in the original and in the copy at which the two last parted.
    parted: Option<[usize; 2]>,
}

impl Suffixes {
    /// `tokens` are a prompt at first, and then have one more each time.
    pub fn update(&mut self, tokens: &[u32]) {
        for end in self.earlier.len()..=tokens.len() {
            let pair = tokens[..end].last_chunk();
            self.earlier.push(pair.and_then(|&pair| self.latest.insert(pair, end)));
        }
        let last = tokens.len() - 1;
        let broken =
            self.found.filter(|found| found.len >= COPY && tokens[found.next] != tokens[last]);
        self.parted =
            broken.map(|found| [found.next, last]).or(self.parted).filter(|x| last - x[1] < EDIT);

        let going_on = self.found.map(|found| found.next + 1);
        let aligned = self.parted.map(|[original, copy]| original + tokens.len() - copy);
        let ends = std::iter::successors(self.earlier[tokens.len()], |&end| self.earlier[end]);
        let places = going_on.into_iter().chain(aligned).chain(ends.take(CANDIDATES));
        let matches = places.map(|next| self.measure(tokens, next));
        self.found = matches.filter(|found| found.len >= 2).min_by_key(|found| LONG - found.len);
    }

    fn measure(&self, tokens: &[u32], next: usize) -> Match {
        let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(LONG).take_while(|(a, b)| a == b).count();
        let resumes =
            len > 0 && self.parted.is_some_and(|[at, _]| (at..=at + EDIT).contains(&next));
        Match { next, len: if resumes { LONG.min(len + COPY) } else { len } }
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

    #[test]
    fn a_copy_is_taken_up_again_after_an_edit() {
        // A token that is replaced, three that are left out, and one that is put in.
        for (edited, next) in [(&[99, 11][..], 12), (&[13, 14], 15), (&[99, 10, 11], 12)] {
            let (mut tokens, mut suffixes) =
                (Vec::from_iter((0..40).chain(0..10)), Suffixes::default());
            suffixes.update(&tokens);
            for &token in edited {
                tokens.push(token);
                suffixes.update(&tokens);
            }
            assert!(suffixes.found.is_some_and(|x| x.next == next && x.len > COPY), "{edited:?}");
        }
    }
}
