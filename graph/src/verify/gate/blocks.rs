//! Excerpts of the ops on blocks of a paged cache, from only the entries that the rows see.

use super::excerpt::{Excerpt, Pick, renumber, rising};
use crate::reference::{block_scores, evaluate};
use crate::task::Definition;
use crate::{Op, PADDING, PagedBlocks, Result, Tensor};

/// Scores that differ by less than this part of the highest may be ordered either way in f32.
const ROUNDING: f64 = 1e-5;

impl Excerpt<'_> {
    pub fn block_mean(&self, node: &Definition, len: usize, pick: Pick) -> Result<Tensor> {
        let rows = Pick::rows(pick.rows);
        let (slots, count) = (self.value(node.inputs[1], rows)?, self.shape(node.inputs[0])[0]);
        let named = slots.to_u32()?.into_iter().map(|slot| slot as usize).filter(|&x| x < count);
        let kept = rising(named.chain([0]).flat_map(|x| x - x % len..x - x % len + len));
        let state = self.value(node.inputs[0], Pick::rows(Some(&kept)))?;
        evaluate(&node.op, &[&state, &renumber(&slots, &kept)?], &rows.spec(&node.spec))
    }

    /// `caches` inputs follow the queries, each with `per_page` entries in a page.
    pub fn paged_inputs(
        &self,
        node: &Definition,
        [caches, per_page, page_size]: [usize; 3],
        rows: Pick,
    ) -> Result<Vec<Tensor>> {
        let input = |place: usize, pick| self.value(node.inputs[place], pick);
        let (positions, sequences) = (input(caches + 1, rows)?, input(caches + 2, rows)?);
        let table = input(caches + 3, Pick::ALL)?;
        let pages = pages_seen([&positions, &sequences, &table], page_size)?;
        let len = self.shape(node.inputs[1])[0];
        let pages = Vec::from_iter(pages.into_iter().filter(|page| page * per_page < len));
        let entries = Vec::from_iter(pages.iter().flat_map(|x| x * per_page..(x + 1) * per_page));

        let mut inputs = vec![input(0, rows)?];
        for cache in 1..=caches {
            inputs.push(input(cache, Pick::rows(Some(&entries)))?);
        }
        inputs.extend([positions, sequences, renumber(&table, &pages)?]);
        Ok(inputs)
    }

    pub fn block_attention(
        &self,
        node: &Definition,
        page_size: usize,
        pick: Pick,
    ) -> Result<Tensor> {
        let rows = Pick::rows(pick.rows);
        let mut inputs = self.paged_inputs(node, [2, page_size, page_size], rows)?;
        inputs.push(self.value(node.inputs[6], rows)?);
        evaluate(&node.op, &Vec::from_iter(&inputs), &rows.spec(&node.spec))
    }

    /// The reference's choice, or `found` for each row where only rounding parts the two.
    pub fn top_blocks(&self, node: &Definition, rows: Pick, found: &Tensor) -> Result<Tensor> {
        let Op::TopBlocks { blocks: blocks @ PagedBlocks { len, page_size }, count } = node.op
        else {
            return self.node(node, rows);
        };
        let inputs = self.paged_inputs(node, [1, page_size / len, page_size], rows)?;
        let inputs = Vec::from_iter(&inputs);
        let (mut ids, own) =
            (evaluate(&node.op, &inputs, found.spec())?.to_u32()?, found.to_u32()?);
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

/// Page 0, and each page that holds a position up to that of a row.
pub(super) fn pages_seen(
    [positions, sequences, table]: [&Tensor; 3],
    page_size: usize,
) -> Result<Vec<usize>> {
    let (ids, mut pages) = (table.to_u32()?, vec![0]);
    for (position, sequence) in positions.to_u32()?.into_iter().zip(sequences.to_u32()?) {
        let own = ids.chunks(table.spec().row_len()).nth(sequence as usize).unwrap_or_default();
        let seen = if position == PADDING { 0 } else { position as usize / page_size + 1 };
        pages.extend(own.iter().take(seen).map(|&page| page as usize));
    }
    Ok(rising(pages))
}

/// Whether `ids` rise, and leave out no block that is clearly better, or equal and earlier.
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
    let (gap, highest) = (scores[best] - scores[worst], scores.iter().copied().fold(0.0, f64::max));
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
