//! Finds where the latest tokens have occurred before, and drafts the tokens that followed them
//! there.

use std::collections::HashMap;

/// How many earlier places with the same last two tokens are compared.
const CANDIDATES: usize = 16;
/// The length at which a match is as good as any longer one.
const LONG: usize = 32;
/// When a match of this length breaks, the output is likely an edited copy. A match that resumes
/// the copy gets this many tokens added to its length.
const COPY: usize = 8;
/// A match resumes a copy if it is within this many tokens of the break, in both the copy and the
/// original.
const EDIT: usize = 32;

/// An earlier occurrence of the last `len` tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SuffixMatch {
    /// The position of the token that followed then.
    pub next: usize,
    pub len: usize,
}

/// An index of one sequence by pairs of tokens, with the best match for its present end.
#[derive(Default)]
pub(super) struct SuffixIndex {
    /// For each pair of tokens, where it last ended.
    latest: HashMap<[u32; 2], usize>,
    /// For each end of a pair, the one before it with the same tokens.
    earlier: Vec<Option<usize>>,
    pub found: Option<SuffixMatch>,
    /// The positions in the original and in the copy at which the two last diverged.
    diverged: Option<[usize; 2]>,
}

impl SuffixIndex {
    /// Indexes the new tokens, and finds the best match. `tokens` are the prompt at first, and then
    /// grow by one with each call.
    pub fn update(&mut self, tokens: &[u32]) {
        for end in self.earlier.len()..=tokens.len() {
            let pair = tokens[..end].last_chunk();
            self.earlier.push(pair.and_then(|&pair| self.latest.insert(pair, end)));
        }
        let last = tokens.len() - 1;
        let broken =
            self.found.filter(|found| found.len >= COPY && tokens[found.next] != tokens[last]);
        self.diverged =
            broken.map(|found| [found.next, last]).or(self.diverged).filter(|x| last - x[1] < EDIT);

        let continued = self.found.map(|found| found.next + 1);
        let aligned = self.diverged.map(|[original, copy]| original + tokens.len() - copy);
        let ends = std::iter::successors(self.earlier[tokens.len()], |&end| self.earlier[end]);
        let candidates = continued.into_iter().chain(aligned).chain(ends.take(CANDIDATES));
        let matches = candidates.map(|next| self.measure(tokens, next));
        self.found = matches.filter(|found| found.len >= 2).min_by_key(|found| LONG - found.len);
    }

    /// Returns the match that ends just before position `next`.
    fn measure(&self, tokens: &[u32], next: usize) -> SuffixMatch {
        let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(LONG).take_while(|(a, b)| a == b).count();
        let resumes =
            len > 0 && self.diverged.is_some_and(|[at, _]| (at..=at + EDIT).contains(&next));
        SuffixMatch { next, len: if resumes { LONG.min(len + COPY) } else { len } }
    }

    /// Returns `count` tokens that followed the match. If they reach the end of the sequence, they
    /// repeat.
    pub fn draft(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        let followed = self.found.map_or(&[][..], |found| &tokens[found.next..]);
        followed.iter().copied().cycle().take(count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(tokens: &[u32]) -> Vec<u32> {
        let mut suffixes = SuffixIndex::default();
        suffixes.update(tokens);
        suffixes.draft(tokens, 3)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(draft(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3]), [4, 5, 9]);
        assert_eq!(draft(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 8, 2, 3]), [6, 7, 8]);
        assert_eq!(draft(&[5, 1, 2, 1, 2]), [1, 2, 1]);
        assert!(draft(&[1, 2, 3, 2]).is_empty() && draft(&[1]).is_empty());
    }

    #[test]
    fn a_copy_is_taken_up_again_after_an_edit() {
        // A token that is replaced, three that are left out, and one that is put in.
        for (edited, next) in [(&[99, 11][..], 12), (&[13, 14], 15), (&[99, 10, 11], 12)] {
            let mut tokens = Vec::from_iter((0..40).chain(0..10));
            let mut suffixes = SuffixIndex::default();
            suffixes.update(&tokens);
            for &token in edited {
                tokens.push(token);
                suffixes.update(&tokens);
            }
            assert!(suffixes.found.is_some_and(|x| x.next == next && x.len > COPY), "{edited:?}");
        }
    }
}
