//! Cases for attention, and for the norm, RoPE and KV write that lead to it.

use std::ops::Range;

use super::case::Case;
use super::op_case::{CaseBuilder, case};
use crate::verify::random::{encode, floats};
use crate::{Attention, DType, PADDING, Paging, Result, RopeStyle, Tensor, Value};

pub(super) fn cases() -> Vec<Case> {
    [head_transforms(), unpaged(), paged()].into_iter().flatten().collect()
}

fn head_transforms() -> Vec<Case> {
    vec![
        case("heads/partial rope", &[9], |t| {
            let rotations = t.floats(&[2, 10], 0.7)?;
            Ok(vec![t.rope(t.extremes(&[3, 80])?, rotations, RopeStyle::Halves)?])
        }),
        case("heads/norm and rope", &[3], |t| {
            let x = head_norm(t, t.extremes(&[5, 256])?, 256)?;
            Ok(vec![t.rope(x, t.floats(&[2, 128], 0.7)?, RopeStyle::Interleaved)?])
        }),
        case("heads/scatter of two axes", &[9], |t| {
            let state = t.initial_state(t.random(DType::F32, &[12, 1031], 1.0)?)?;
            let slots = t.ids(&[11, PADDING, 0, 12, 5, 4, 1 << 31, 7, PADDING])?;
            t.scatter(state, t.extremes(&[1031])?, slots).map(|_| Vec::new())
        }),
        case("heads/normed lanes into f16", &[1, 33], |t| layer(t, 128, DType::F16, true)),
        case("heads/lanes into f32", &[3], |t| layer(t, 16, DType::F32, false)),
        case("heads/normed lanes into int8", &[3], |t| layer(t, 96, DType::Int8, true)),
        case("heads/rotated tails", &[3], |t| {
            let rotations = t.floats(&[2, 8], 0.7)?;
            let tail =
                |heads| t.rope(t.floats(&[heads, 16], 1.0)?, rotations, RopeStyle::Interleaved);
            let latent = head_norm(t, t.extremes(&[1, 48])?, 48)?;
            let state = t.initial_state(t.random(DType::F16, &[4, 1, 64], 1.0)?)?;
            t.scatter(state, t.concat(latent, tail(1)?, 2)?, t.ids(&[2, PADDING, 0])?)?;
            Ok(vec![t.concat(t.floats(&[5, 22], 1.0)?, tail(5)?, 2)?])
        }),
        case("heads/a quantized matrix each", &[1, 5, 70], |t| head_product(t, DType::Q8_0, 96)),
        case("heads/a float matrix each", &[2, 33], |t| head_product(t, DType::F32, 20)),
        case("heads/int8 levels", &[6], int8_levels),
    ]
}

/// Checks the rounding into an int8 KV cache. Beside one value of 127 steps, the others are a
/// little short of one step, so rounding them the wrong way misses the bound. One row has a NaN,
/// and one zeros.
fn int8_levels(t: &CaseBuilder) -> Result<Vec<Value>> {
    let value = |i: usize| {
        let step = [1.0, -4096.0, 0.046875, 1.5 / 1048576.0][(i / 16 + i / 64) % 4];
        step * if i % 16 == i / 16 % 16 { 126.9 } else { [0.9, -0.6][i % 2] }
    };
    let mut values = Vec::from_iter((0..t.rows * 64).map(value));
    values[4 * 64 + 5] = f32::NAN;
    values[5 * 64..].fill(0.0);
    let entries = t.per_row(Tensor::from_f32(&[t.rows, 2, 32], values)?)?;
    let state = t.initial_state(t.random(DType::Int8, &[8, 2, 32], 1.0)?)?;
    t.scatter(state, entries, t.ids(&[7, 0, 2, 1, 4, 5])?).map(|_| Vec::new())
}

fn head_product(t: &CaseBuilder, dtype: DType, depth: usize) -> Result<Vec<Value>> {
    let weights = t.weight(dtype, &[3 * 43, depth], (depth as f32).sqrt().recip())?;
    Ok(vec![t.head_matmul(t.extremes(&[3, depth])?, weights)?])
}

fn head_norm(t: &CaseBuilder, x: Value, len: usize) -> Result<Value> {
    t.rms_norm(x, t.weight(DType::F32, &[len], 1.0)?, 1e-6)
}

/// Builds three head transforms as one task, then attention to what they stored. The second row is
/// padding.
fn layer(t: &CaseBuilder, len: usize, dtype: DType, normed: bool) -> Result<Vec<Value>> {
    let style = if normed { RopeStyle::Halves } else { RopeStyle::Interleaved };
    let rotations = t.floats(&[2, len / 2], 0.7)?;
    let rotated = |heads: usize| match normed {
        true => t.rope(head_norm(t, t.extremes(&[heads, len])?, len)?, rotations, style),
        false => t.rope(t.floats(&[heads, len], 1.0)?, rotations, style),
    };
    let pages = [2, 0, 3];
    let positions: Vec<_> = [0, PADDING].into_iter().chain(1..32).collect();
    let slot = |&j: &u32| if j == PADDING { j } else { pages[j as usize / 16] * 16 + j % 16 };
    let slots = t.ids(&positions.iter().map(slot).collect::<Vec<_>>())?;
    let store = |entries| {
        let unused = encode(dtype, &[64, 2, len], vec![f32::NAN; 64 * 2 * len])?;
        t.scatter(t.initial_state(unused)?, entries, slots)
    };
    let qkv = [rotated(4)?, store(rotated(2)?)?, store(t.floats(&[2, len], 1.0)?)?];
    let paging = Paging {
        positions: t.ids(&positions)?,
        sequences: t.ids(&[0])?,
        pages: t.fixed(Tensor::from_u32(&[1, 3], pages.to_vec())?)?,
        page_size: 16,
    };
    Ok(vec![t.paged_attention(qkv, paging, None, settings(len, None))?])
}

fn settings(len: usize, window: Option<usize>) -> Attention {
    Attention::new((len as f32).sqrt().recip()).with_window(window)
}

fn unpaged() -> Vec<Case> {
    let named = |name: &str, rows, [heads, kv_heads, len]: [usize; 3], causal, window, size| {
        case(format!("attention/rows/{name}"), &[rows], move |t| {
            let [q, k, v] = [heads, kv_heads, kv_heads].map(|n| t.floats(&[n, len], size));
            let mut settings = settings(len, window);
            settings.scale /= size * size;
            Ok(vec![t.attention([q?, k?, v?], causal, settings)?])
        })
    };
    vec![
        named("both ways", 33, [3, 3, 32], false, None, 1.0),
        named("causal and huge", 130, [4, 2, 64], true, None, 2e5),
        named("window and odd heads", 9, [2, 1, 21], true, Some(4), 1.0),
    ]
}

/// Attention to a paged KV cache in which every entry that no row may see is NaN.
#[derive(Clone)]
struct PagedCase {
    /// The query heads, the KV heads, and `head_dim`.
    heads: [usize; 3],
    dtype: DType,
    page_size: usize,
    window: Option<usize>,
    chunk: Option<usize>,
    soft_cap: Option<f32>,
    values: Values,
    /// The positions that form a two-way span in every sequence, if any do.
    span: Option<Range<u32>>,
    sinks: bool,
    /// The size of the queries, which the scale undoes.
    size: f32,
    /// Multiplies the scores.
    sharpness: f32,
    /// Each row's sequence and position.
    rows: Vec<(u32, u32)>,
}

/// Where the values of a [`PagedCase`] are.
#[derive(Clone, Copy)]
enum Values {
    LikeKeys,
    /// In a cache of their own, with heads of this length.
    Own(usize),
    /// In that many elements at the start of each key.
    Latent(usize),
}

fn paged() -> Vec<Case> {
    let base = PagedCase {
        heads: [8, 2, 128],
        dtype: DType::F16,
        page_size: 16,
        window: None,
        chunk: None,
        soft_cap: None,
        values: Values::LikeKeys,
        span: None,
        sinks: false,
        size: 1.0,
        sharpness: 1.0,
        rows: Vec::new(),
    };
    let with =
        |heads, rows: &[(u32, u32)]| PagedCase { heads, rows: rows.to_vec(), ..base.clone() };
    let run = |sequence, positions: Range<u32>| positions.map(move |j| (sequence, j));
    let pad = (0, PADDING);
    let batch = [(0, 1100), (1, 0), pad, (2, 255), (2, 256), (1, 15), (1, 16), (3, 512)];
    let edges = [(0, 38), (0, 39), (0, 40), (1, 700), pad, (2, 294), (2, 295), (2, 296)];
    let chunk: Vec<_> = run(0, 200..327).chain([pad; 3]).collect();
    let mixed: Vec<_> =
        run(2, 0..11).chain([pad, (0, 300)]).chain(run(1, 25..44)).chain([(3, 7)]).collect();
    let deep: Vec<_> = run(0, 1020..1030).chain([pad, (1, 2)]).collect();
    let windowed = |paged| PagedCase { window: Some(40), sinks: true, ..paged };
    let int8 = |paged| PagedCase { dtype: DType::Int8, size: 2e5, sharpness: 30.0, ..paged };
    let valued = |values, paged| PagedCase { values, ..paged };
    let capped = |paged| PagedCase { soft_cap: Some(5.0), sharpness: 4.0, ..paged };
    let chunked = |paged| PagedCase { chunk: Some(37), ..paged };
    let spanned = |paged| PagedCase { span: Some(28..41), window: Some(20), ..paged };
    let cases: [(&str, &[usize], PagedCase); 26] = [
        ("shorter values", &[3, 33], valued(Values::Own(32), with([4, 2, 96], &mixed))),
        ("longer and odd values", &[3], valued(Values::Own(42), with([2, 1, 16], &batch))),
        ("heads of 512", &[1, 17], with([8, 2, 512], &mixed[12..])),
        ("latent", &[1, 17], valued(Values::Latent(512), with([20, 1, 576], &mixed[12..]))),
        ("latent from int8", &[3, 33], int8(valued(Values::Latent(64), with([3, 1, 96], &mixed)))),
        ("soft cap", &[8], capped(windowed(with([4, 2, 64], &batch)))),
        ("prefill with a soft cap", &[33], capped(with([4, 2, 64], &mixed))),
        ("chunk edges", &[8], chunked(with([2, 1, 32], &edges))),
        ("prefill in chunks", &[130], chunked(with([2, 1, 64], &chunk))),
        ("two-way span", &[8], spanned(with([2, 1, 32], &edges))),
        ("prefill with a two-way span", &[33], spanned(with([4, 2, 64], &mixed))),
        ("decode", &[1, 3, 8], PagedCase { size: 2e5, ..with([8, 2, 128], &batch) }),
        ("window edges and sinks", &[8], windowed(with([9, 3, 64], &edges))),
        ("sharp scores", &[3], PagedCase { sharpness: 60.0, ..with([2, 2, 32], &batch) }),
        (
            "f32 and odd pages",
            &[2],
            PagedCase { dtype: DType::F32, page_size: 5, ..with([7, 1, 80], &batch) },
        ),
        ("long heads", &[1, 9], PagedCase { page_size: 64, ..with([2, 1, 256], &mixed[12..]) }),
        ("wide group", &[1], with([16, 1, 16], &edges[3..])),
        ("prefill", &[130], PagedCase { size: 2e5, sharpness: 30.0, ..with([4, 1, 128], &chunk) }),
        (
            "prefill of short heads",
            &[130],
            PagedCase { sinks: true, sharpness: 30.0, ..with([2, 1, 64], &chunk) },
        ),
        (
            "prefill of long heads",
            &[70],
            PagedCase { sharpness: 30.0, ..with([2, 1, 256], &chunk) },
        ),
        (
            "prefill of few rows at depth",
            &[12],
            PagedCase { sinks: true, ..with([3, 1, 80], &deep) },
        ),
        ("prefill with a window", &[130], windowed(with([3, 1, 64], &chunk))),
        ("prefill of several sequences", &[33], with([4, 2, 64], &mixed)),
        ("decode from int8", &[8], int8(with([8, 2, 128], &batch))),
        ("prefill from int8", &[33], int8(windowed(with([4, 2, 96], &mixed)))),
        (
            "prefill from f32",
            &[33],
            PagedCase { dtype: DType::F32, ..windowed(with([2, 2, 80], &mixed)) },
        ),
    ];
    let named = |(name, rows, paged): (&str, &[usize], PagedCase)| {
        case(format!("attention/paged/{name}"), rows, move |t| paged.build(t))
    };
    cases.into_iter().map(named).collect()
}

impl PagedCase {
    fn build(&self, t: &CaseBuilder) -> Result<Vec<Value>> {
        let [heads, kv_heads, len] = self.heads;
        let (table, seen) = self.place(t);
        let cache = |len: usize| {
            let entry = |&seen: &bool| match seen {
                true => floats(&mut t.rng(), kv_heads * len, 1.0),
                false => vec![f32::NAN; kv_heads * len],
            };
            let values = seen.iter().flat_map(entry).collect();
            t.initial_state(encode(self.dtype, &[seen.len(), kv_heads, len], values)?)
        };
        let (sequences, positions): (Vec<_>, Vec<_>) = self.rows.iter().copied().unzip();
        let paging = Paging {
            positions: t.ids(&positions)?,
            sequences: t.ids(&sequences)?,
            pages: t.fixed(Tensor::from_u32(&[table.len(), table[0].len()], table.concat())?)?,
            page_size: self.page_size,
        };
        let mut settings = settings(len, self.window);
        settings.scale *= self.sharpness / self.size;
        settings.chunk = self.chunk;
        settings.soft_cap = self.soft_cap;
        let sinks = self.sinks.then(|| t.weight(DType::F32, &[heads], 2.0)).transpose()?;
        let q = t.floats(&[heads, len], self.size)?;
        let k = cache(len)?;
        let v = match self.values {
            Values::LikeKeys => cache(len)?,
            Values::Own(len) => cache(len)?,
            Values::Latent(len) => {
                settings.value_dim = Some(len);
                k
            }
        };
        let qkv = [q, k, v];
        if self.span.is_some() {
            let ends =
                Vec::from_iter(positions.iter().map(|&j| self.span_end(j).unwrap_or(PADDING)));
            return Ok(vec![t.span_attention(qkv, paging, t.ids(&ends)?, settings)?]);
        }
        Ok(vec![t.paged_attention(qkv, paging, sinks, settings)?])
    }

    /// Returns the last position of the span that `position` is in.
    fn span_end(&self, position: u32) -> Option<u32> {
        self.span.as_ref().filter(|span| span.contains(&position)).map(|span| span.end - 1)
    }

    /// Returns a shuffled page table, and for each slot whether a row sees it. Entries of the table
    /// that no row needs point at a page that is all NaN.
    fn place(&self, t: &CaseBuilder) -> (Vec<Vec<u32>>, Vec<bool>) {
        let rows = self.rows[..t.rows].iter().filter(|(_, position)| *position != PADDING);
        let keys = rows.flat_map(|&(sequence, position)| {
            let end = position as usize + 1;
            let first = end.saturating_sub(self.window.unwrap_or(end));
            let first = first.max(self.chunk.map_or(0, |chunk| (end - 1) - (end - 1) % chunk));
            let end = self.span_end(position).map_or(end, |last| last as usize + 1);
            (first..end).map(move |j| (sequence as usize, j / self.page_size, j % self.page_size))
        });
        let mut pages: Vec<_> = keys.clone().map(|(sequence, page, _)| (sequence, page)).collect();
        pages.sort();
        pages.dedup();
        t.rng().shuffle(&mut pages);
        let (sequences, longest) = pages.iter().fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)));
        let mut table = vec![vec![0; longest + 2]; sequences + 1];
        (1..).zip(&pages).for_each(|(place, &(sequence, page))| table[sequence][page] = place);
        let mut seen = vec![false; (pages.len() + 1) * self.page_size];
        for (sequence, page, within) in keys {
            seen[table[sequence][page] as usize * self.page_size + within] = true;
        }
        (table, seen)
    }
}
