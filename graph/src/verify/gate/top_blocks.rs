//! Checks a selection of blocks, allowing for scores that differ only by rounding.

use super::auditor::StageAuditor;
use super::subset::Subset;
use crate::reference::{block_scores, evaluate};
use crate::task::Definition;
use crate::{Op, PagedBlocks, Result, Tensor};

/// Scores that differ by less than this part of the highest may be ordered either way in f32.
const ROUNDING: f64 = 1e-5;

impl StageAuditor<'_> {
    /// Returns the reference's selection, but `found` for each row where only rounding separates
    /// the two.
    pub fn top_blocks(&self, node: &Definition, rows: Subset, found: &Tensor) -> Result<Tensor> {
        let Op::TopBlocks { blocks: blocks @ PagedBlocks { len, page_size }, count } = node.op
        else {
            return self.node(node, rows);
        };
        let inputs = self.paged_inputs(node, [1, page_size / len, page_size], rows)?;
        let inputs = Vec::from_iter(&inputs);
        let mut ids = evaluate(&node.op, &inputs, found.spec())?.to_u32()?;
        let own = found.to_u32()?;
        if ids != own {
            let rows = ids.chunks_mut(count).zip(own.chunks(count));
            for ((ids, own), scores) in rows.zip(block_scores(blocks, &inputs)?) {
                if is_as_good(own, &scores) {
                    ids.copy_from_slice(own);
                }
            }
        }
        Tensor::from_u32(found.shape(), ids)
    }
}

/// Returns whether `ids` ascend, and leave out no block that is clearly better, or equal and
/// earlier.
fn is_as_good(ids: &[u32], scores: &[f64]) -> bool {
    let is_list =
        ids.is_sorted_by(|a, b| a < b) && ids.iter().all(|&x| (x as usize) < scores.len());
    let order = |a: &usize, b: &usize| scores[*a].total_cmp(&scores[*b]).then(b.cmp(a));
    let (taken, left): (Vec<_>, Vec<_>) =
        (0..scores.len()).partition(|&id| ids.binary_search(&(id as u32)).is_ok());
    let (Some(worst), Some(best)) =
        (taken.into_iter().min_by(order), left.into_iter().max_by(order))
    else {
        return false;
    };
    let gap = scores[best] - scores[worst];
    let highest = scores.iter().copied().fold(0.0, f64::max);
    is_list && gap <= ROUNDING * highest && (gap != 0.0 || worst < best)
}

#[cfg(test)]
mod tests {
    use super::is_as_good;

    #[test]
    fn only_rounding_excuses_another_choice() {
        let scores = [1.0, 3.0, 1.0, 1.000_001, 0.5];
        assert!(is_as_good(&[1, 3], &scores) && is_as_good(&[0, 1], &scores));
        for wrong in [[1, 4], [0, 3], [3, 1], [1, 1], [1, 5]] {
            assert!(!is_as_good(&wrong, &scores), "{wrong:?}");
        }
        assert!(!is_as_good(&[1, 2], &scores[..3]), "a tie goes to the lower id");
    }
}
