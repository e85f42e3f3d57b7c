//! Type inference: the type of each op's result, or what is wrong with its inputs.

use crate::ir::shape::bracketed;
use crate::sampling::SETTINGS_WORDS;
use crate::{
    Attention, DType, Dim, ExpertGroups, Keys, Node, Op, PagedBlocks, SizeExpr, Type, Window,
};

/// A result whose error is a message, to which the builder adds the node's name.
type Inferred<T> = Result<T, String>;

const MAX_RANK: usize = 6;
/// The limit on experts, because routing keeps a counter or a score for each in workgroup memory.
const MAX_EXPERTS: usize = 1024;
/// The limit on the rows that a convolution reaches back to, which a thread keeps in registers.
const MAX_HISTORY: usize = 64;
/// The limit on the delta rule's key size and on a scan's state size, because lines of that length
/// are kept in registers.
const MAX_KEY_LEN: usize = 512;
/// The limit on an indexer's query, because selecting blocks keeps a row's heads in workgroup
/// memory.
const MAX_INDEX_QUERY: usize = 2048;
/// The limit on the heads of attention in a batch, which a team of threads keeps in registers.
const MAX_BATCH_HEAD: usize = 256;

/// Returns the type of `op` applied to `inputs`, or says why they do not suit it.
pub(crate) fn result_type(op: &Op, inputs: &[&Node]) -> Inferred<Type> {
    check_kinds(op, inputs)?;
    if let Op::Reshape(to) | Op::Expand(to) = op {
        check_shape(to)?;
    }
    let shapes: Vec<&[Dim]> = inputs.iter().map(|input| &input.ty.shape[..]).collect();
    let shape = result_shape(op, &shapes).map_err(|needs| {
        let found: Vec<_> = shapes.iter().map(|shape| bracketed(shape)).collect();
        format!("{} needs {needs}, found {}", op.name(), found.join(" and "))
    })?;
    if let Op::Attention { settings: Attention { value_dim: Some(len), .. }, .. } = op {
        let dtype = inputs[2].ty.dtype;
        require(len.is_multiple_of(dtype.block_len()), || {
            format!("attention needs a value_dim of whole blocks of {dtype}, found {len}")
        })?;
    }
    let dtype = match op {
        Op::Iota(_) | Op::TopK { .. } | Op::Sample { .. } => DType::U32,
        Op::BlockIds { .. } | Op::TopBlocks { .. } | Op::ToIds => DType::U32,
        Op::Scatter => inputs[0].ty.dtype,
        Op::Reshape(_) if inputs[0].ty.dtype == DType::U32 => DType::U32,
        _ => DType::F32,
    };
    check_shape(&shape)?;
    Ok(Type { dtype, shape })
}

pub(crate) fn check_shape(shape: &[Dim]) -> Inferred<()> {
    let fixed = shape.iter().filter_map(Dim::fixed).collect();
    crate::Spec::new(DType::F32, fixed).map_err(|error| error.to_string())?;
    require(shape.len() <= MAX_RANK, || {
        format!("{} has more than {MAX_RANK} axes", bracketed(shape))
    })
}

/// What an op accepts as one of its inputs, apart from the shape.
#[derive(Clone, Copy, Debug, PartialEq)]
enum InputKind {
    Floats,
    Ids,
    State,
    FloatState,
    FullState,
    FloatsOrIds,
    FloatsOrState,
    Constant,
}

fn expected_kinds(op: &Op) -> Vec<InputKind> {
    use InputKind::*;
    match op {
        Op::Input | Op::State | Op::Constant(_) | Op::Iota(_) => vec![],
        Op::Unary(_) | Op::Reduce { .. } | Op::Softmax => vec![Floats],
        Op::Transpose { .. } | Op::Slice { .. } => vec![Floats],
        Op::Binary(_) | Op::Norm { .. } | Op::Concat { .. } => vec![Floats, Floats],
        Op::MatMul | Op::HeadMatMul | Op::Mix | Op::Rope(_) => vec![Floats, Floats],
        Op::TopK { .. } | Op::ToIds | Op::Pool { .. } => vec![Floats],
        Op::Narrow { .. } | Op::Expand(_) => vec![Floats],
        Op::BatchMatMul | Op::Conv { .. } => vec![Floats, Floats],
        Op::Where => vec![Floats; 3],
        Op::BatchAttention { bias, .. } => vec![Floats; 3 + usize::from(*bias)],
        Op::ExpertMatMul { bias } => {
            [Floats, Constant, Ids, Floats][..3 + usize::from(*bias)].to_vec()
        }
        Op::Reshape(_) | Op::Transfer => vec![FloatsOrIds],
        Op::Gather => vec![FloatsOrState, Ids],
        Op::Scatter => vec![State, Floats, Ids],
        Op::Rotations { .. } | Op::BlockIds { .. } | Op::ToFloat => vec![Ids],
        Op::Convolve { .. } => vec![FullState, Floats, Floats, Ids, Ids],
        Op::DeltaRule(_) => vec![FullState, Floats, Floats, Floats, Ids, Ids],
        Op::SelectiveScan => vec![FullState, Floats, Floats, Floats, Floats, Ids, Ids],
        Op::BlockMean { .. } => vec![FloatState, Ids],
        Op::TopBlocks { .. } => vec![Floats, FloatState, Ids, Ids, Ids],
        Op::BlockAttention { .. } => vec![Floats, State, State, Ids, Ids, Ids, Ids],
        Op::Pick | Op::Sample { .. } => vec![Floats, Ids],
        Op::EditLogits => vec![Floats, Ids, Ids],
        Op::Attention { keys, spans, sinks, .. } => {
            let mut kinds = match keys {
                Keys::Rows { .. } => vec![Floats; 3],
                Keys::Paged { .. } => vec![Floats, State, State, Ids, Ids, Ids],
            };
            kinds.extend(spans.then_some(Ids));
            kinds.extend(sinks.then_some(Floats));
            kinds
        }
    }
}

fn check_kinds(op: &Op, inputs: &[&Node]) -> Inferred<()> {
    let kinds = expected_kinds(op);
    require(kinds.len() == inputs.len(), || {
        format!("{} takes {} inputs, found {}", op.name(), kinds.len(), inputs.len())
    })?;
    for (kind, input) in kinds.into_iter().zip(inputs) {
        let state = input.is_state();
        let ids = input.ty.dtype == DType::U32;
        let is_int8 = input.ty.dtype == DType::Int8;
        let (is_valid, needs) = match kind {
            InputKind::Floats => (!state && !ids, "floats"),
            InputKind::Ids => (ids, "u32 ids"),
            InputKind::Constant => (!ids && matches!(input.op, Op::Constant(_)), "a stored weight"),
            InputKind::State => (state, "state"),
            InputKind::FloatState => (state && !is_int8, "f32 or f16 state"),
            InputKind::FullState => (state && input.ty.dtype == DType::F32, "f32 state"),
            InputKind::FloatsOrIds => (!state, "floats or ids"),
            InputKind::FloatsOrState => (!ids && !is_int8, "floats, or f32 or f16 state"),
        };
        require(is_valid, || {
            let is_misplaced = state && kind != InputKind::FullState && !is_int8;
            let found =
                if is_misplaced { "state, which gather reads" } else { input.ty.dtype.name() };
            format!("{} needs {needs}, but \"{}\" is {found}", op.name(), input.name)
        })?;
    }
    Ok(())
}

/// Returns the shape of an op's result. The error says what shapes the op needs.
fn result_shape(op: &Op, shapes: &[&[Dim]]) -> Inferred<Vec<Dim>> {
    match (op, shapes) {
        (Op::Iota(len), _) => Ok(vec![len.clone()]),
        (Op::Unary(_) | Op::ToFloat | Op::ToIds, [x]) => Ok(x.to_vec()),
        (Op::Where, [condition, a, b]) => broadcast(a, b)
            .and_then(|shape| broadcast(condition, &shape))
            .ok_or("shapes that broadcast".into()),
        (Op::Binary(_), [a, b]) => broadcast(a, b).ok_or("shapes that broadcast".into()),
        (Op::Reduce { axis, .. }, [x]) => with_axis(x, *axis, 1),
        (Op::Softmax, [x]) => shape_if(x, !x.is_empty(), "at least one axis"),
        (Op::Norm { eps, .. }, [x, weight]) => {
            require(eps.is_finite() && *eps >= 0.0, || format!("an eps of 0 or more, not {eps}"))?;
            shape_if(x, weight.len() == 1 && x.last() == weight.last(), "[.., N] and [N]")
        }
        (Op::Reshape(to), [x]) => {
            let needs = format!("as many elements as {}", bracketed(to));
            let [from, count] = [x, &to[..]].map(|shape| SizeExpr::product(shape).ok());
            shape_if(to, from.is_some() && from == count, &needs)
        }
        (Op::Transpose { axes }, [x]) => {
            let each_once = axes.len() == x.len() && (0..x.len()).all(|axis| axes.contains(&axis));
            require(each_once, || format!("each axis once, not {axes:?}"))?;
            Ok(axes.iter().map(|&axis| x[axis].clone()).collect())
        }
        (Op::Slice { axis, range }, [x]) => {
            // Any named size has a first element, which is how an encoder pools.
            let len = x.get(*axis).map_or(0, |dim| dim.fixed().unwrap_or(1));
            let fits = !range.is_empty() && range.end <= len;
            require(fits, || format!("the range {range:?} within a fixed axis {axis}"))?;
            with_axis(x, *axis, range.len())
        }
        (Op::Concat { axis }, [a, b]) => {
            match (a.get(*axis), b.get(*axis)) {
                (Some(m), Some(n)) if with_axis(a, *axis, 1) == with_axis(b, *axis, 1) => {
                    let len = SizeExpr::from(m).plus(&n.into()).and_then(Dim::try_from);
                    with_axis(a, *axis, len.map_err(|error| error.to_string())?)
                }
                _ => Err(format!("shapes that differ only in axis {axis}")),
            }
        }
        (Op::Gather, [[_, entry @ ..], ids]) if !entry.is_empty() => Ok([*ids, entry].concat()),
        (Op::Gather, _) => Err("a table of two or more axes".into()),
        (Op::Scatter, [state, entries, slots]) => {
            let fits = matches!((state, slots), ([_, entry @ ..], [rows])
                if entries.split_first() == Some((rows, entry)));
            shape_if(state, fits, "[S, ..] and [T, ..] and [T]")
        }
        (Op::MatMul, [[rows @ .., k], [n, depth]]) if k == depth => {
            Ok([rows, std::slice::from_ref(n)].concat())
        }
        (Op::MatMul, [x @ [.., k], _]) => Err(format!("{} x [N, {k}]", bracketed(x))),
        (Op::MatMul, _) => Err("[.., K] x [N, K]".into()),
        (Op::HeadMatMul, [x @ [_, Dim::Fixed(heads), k], [Dim::Fixed(rows), depth]])
            if k == depth && rows.is_multiple_of(*heads) =>
        {
            with_axis(x, 2, rows / heads)
        }
        (Op::HeadMatMul, _) => Err("[T, H, K] x [H * N, K]".into()),
        (Op::TopK { k, groups }, [[rows, Dim::Fixed(len @ ..=MAX_EXPERTS)]]) if k <= len => {
            groups.map_or(Ok(()), |groups| check_groups(groups, *len, *k))?;
            Ok(vec![rows.clone(), Dim::Fixed(*k)])
        }
        (Op::TopK { k, .. }, _) => Err(format!("[T, E] with {k} <= E <= {MAX_EXPERTS}")),
        (Op::Pick, [x, ids]) => {
            let fits = matches!((x, ids), ([rows, _], [same, _]) if rows == same);
            shape_if(ids, fits, "[T, E] and [T, k]")
        }
        (Op::ExpertMatMul { .. }, [x, w, ids, bias @ ..]) => expert_matmul(x, w, ids, bias.first())
            .ok_or_else(|| {
                format!("[T, K] or [T, k, K], [E, N, K], [T, k] and any bias [E, N], with E <= {MAX_EXPERTS}")
            }),
        (Op::Mix, [[rows, k, len], [same_rows, same_k]]) if (rows, k) == (same_rows, same_k) => {
            Ok(vec![rows.clone(), len.clone()])
        }
        (Op::Mix, _) => Err("[T, k, N] and [T, k]".into()),
        (Op::Rotations { frequencies, scale, growth }, [[rows]]) => {
            let finite = scale.is_finite() && frequencies.iter().all(|f| f.is_finite());
            require(finite, || "finite frequencies and scale".into())?;
            let grows = growth.is_none_or(|growth| growth.rate.is_finite() && growth.period > 0);
            require(grows, || "a finite growth with a period of 1 or more".into())?;
            Ok(vec![rows.clone(), 2.into(), frequencies.len().into()])
        }
        (Op::Rotations { .. }, _) => Err("[T]".into()),
        (Op::Rope(_), [x, rotations]) => {
            let fits = matches!((x, rotations),
                ([t, _, Dim::Fixed(d)], [rows, Dim::Fixed(2), Dim::Fixed(f)])
                if t == rows && 2 * f <= *d);
            shape_if(x, fits, "[T, H, D] and [T, 2, F] with 2 * F <= D")
        }
        (Op::Attention { settings, keys, spans, sinks }, [q, k, v, rest @ ..]) => {
            let shape = attention(settings, *keys, [q, k, v], rest, *sinks)?;
            // Spans and sinks together would take a kernel past WebGPU's 8 bindings.
            let fits = !spans || matches!(rest, [_, _, _, ends] if *ends == &q[..1]);
            shape_if(&shape, fits, "span_ends [T], with a paged KV cache and no sinks")
        }
        (Op::Convolve { dilation }, [state, x, weight, from, to]) => {
            convolve(*dilation, [state, x, weight]).and_then(|y| with_runs(y, [from, to]))
        }
        (Op::DeltaRule(rule), [state, qkv, decay, beta, from, to]) => {
            require(rule.eps.is_normal() && rule.eps > 0.0, || "an eps above 0".into())?;
            delta_rule([state, qkv, decay, beta]).and_then(|y| with_runs(y, [from, to]))
        }
        (Op::SelectiveScan, [state, xbc, dt, gate, ad, from, to]) => {
            selective_scan([state, xbc, dt, gate, ad]).and_then(|y| with_runs(y, [from, to]))
        }
        (Op::BlockIds { len }, [ids]) => {
            let fits = ids.len() == 1 && (1..=u32::MAX as usize).contains(len);
            shape_if(ids, fits, "[T] and blocks of 1 or more")
        }
        (Op::BlockMean { len }, [[Dim::Fixed(slots), entry @ ..], ids @ [_]])
            if slots.is_multiple_of(*len) =>
        {
            Ok([*ids, entry].concat())
        }
        (Op::BlockMean { len }, _) => Err(format!("[S, ..] in whole blocks of {len}, and [T]")),
        (Op::TopBlocks { blocks, count }, [q, keys, table @ ..]) => {
            top_blocks(*blocks, [q, keys], table)?;
            Ok(vec![q[0].clone(), Dim::Fixed(*count)])
        }
        (Op::BlockAttention { blocks, scale }, [q, k, v, table @ .., chosen]) => {
            blocks_in_page(*blocks)?;
            let settings = Attention::new(*scale);
            let page_size = blocks.page_size;
            let shape = attention(&settings, Keys::Paged { page_size }, [q, k, v], table, false)?;
            let fits = k == v && matches!(chosen, [rows, Dim::Fixed(_)] if *rows == q[0]);
            shape_if(&shape, fits, "k and v of one shape, and chosen [T, count]")
        }
        (
            Op::EditLogits,
            [
                logits @ [rows, Dim::Fixed(len)],
                [second, Dim::Fixed(SETTINGS_WORDS)],
                [third, Dim::Fixed(words)],
            ],
        ) if rows == second && rows == third && 32 * words >= *len => Ok(logits.to_vec()),
        (Op::EditLogits, _) => Err(format!("[R, V], [R, {SETTINGS_WORDS}] and [R, W] with 32 W >= V")),
        (
            Op::Sample { vocabulary },
            [[rows, Dim::Fixed(len)], [same, Dim::Fixed(SETTINGS_WORDS)]],
        ) if rows == same && (1..=*len).contains(vocabulary) => Ok(vec![rows.clone()]),
        (Op::Sample { vocabulary }, _) => {
            Err(format!("[R, V] and [R, {SETTINGS_WORDS}] with V >= {vocabulary} > 0"))
        }
        (Op::Narrow { axis, start, len, step }, [x]) => {
            let fits = match [Some(start), Some(len), x.get(*axis)].map(|x| x.and_then(Dim::fixed)) {
                [Some(start), Some(len), Some(whole)] => is_within(start, len, *step, whole),
                _ => *step > 0,
            };
            require(fits, || format!("{len} entries from {start}, {step} apart, in axis {axis}"))?;
            with_axis(x, *axis, len.clone())
        }
        (Op::Expand(to), [x]) => {
            let may_fit = |(from, to): (&Dim, &Dim)| {
                from.fixed().zip(to.fixed()).is_none_or(|(from, to)| from == 1 || from == to)
            };
            let fits = x.len() <= to.len() && x.iter().rev().zip(to.iter().rev()).all(may_fit);
            shape_if(to, fits, &format!("a shape that broadcasts to {}", bracketed(to)))
        }
        (Op::BatchMatMul, [a @ [batch @ .., _, k], [b_batch @ .., depth, n]])
            if k == depth && (b_batch.is_empty() || batch == b_batch) =>
        {
            with_axis(a, a.len() - 1, n.clone())
        }
        (Op::BatchMatMul, _) => Err("[.., M, K] x [.., K, N] or [K, N]".into()),
        (Op::Conv { window, groups }, [x, w]) => conv(window, *groups, [x, w]),
        (Op::Pool { window, .. }, [x]) => windowed(window, x),
        (Op::BatchAttention { scale, .. }, [q, k, v, bias @ ..]) => {
            require(scale.is_finite(), || "a finite scale".into())?;
            batch_attention([q, k, v], bias.first().copied())
        }
        _ => Err("a declared type".into()),
    }
}

/// Returns whether `len` entries that are `step` apart from `start` on lie within `whole`.
pub(super) fn is_within(start: usize, len: usize, step: usize, whole: usize) -> bool {
    step > 0 && start.saturating_add(len.saturating_sub(1).saturating_mul(step)) < whole
}

fn windowed(window: &Window, x: &[Dim]) -> Inferred<Vec<Dim>> {
    let [batch, height, width, channels] = x else { return Err("[B, H, W, C]".into()) };
    let places = |axis, len| window.places(axis, len).map_err(|error| error.to_string());
    Ok(vec![batch.clone(), places(0, height)?, places(1, width)?, channels.clone()])
}

fn conv(window: &Window, groups: usize, [x, w]: [&[Dim]; 2]) -> Inferred<Vec<Dim>> {
    use Dim::Fixed;
    match (x, w) {
        (&[_, _, _, Fixed(channels)], &[Fixed(height), Fixed(width), Fixed(depth), Fixed(len)])
            if [height, width] == window.size
                && depth.checked_mul(groups) == Some(channels)
                && len.is_multiple_of(groups) =>
        {
            with_axis(&windowed(window, x)?, 3, len)
        }
        _ => {
            let [height, width] = window.size;
            Err(format!("[B, H, W, C] and [{height}, {width}, C / G, N] with G = {groups} groups"))
        }
    }
}

fn batch_attention([q, k, v]: [&[Dim]; 3], bias: Option<&[Dim]>) -> Inferred<Vec<Dim>> {
    let needs = || "q [B, T, H, D], k [B, S, H, D] and v [B, S, H, Dv]".into();
    let ([batch, queries, heads, len], [_, keys, _, value_len]) = (q, v) else {
        return Err(needs());
    };
    require(k == with_axis(q, 1, keys.clone())? && k[..3] == v[..3], needs)?;
    let is_short = |len: &Dim| len.fixed().is_some_and(|x| x % 4 == 0 && x <= MAX_BATCH_HEAD);
    require(is_short(len) && is_short(value_len), || {
        format!("D and Dv that divide by 4, up to {MAX_BATCH_HEAD}")
    })?;
    let scores = [batch, heads, queries, keys].map(Dim::clone);
    let fits =
        |bias: &[Dim]| bias.len() == 4 && broadcast(bias, &scores).is_some_and(|x| x == scores);
    require(bias.is_none_or(fits), || {
        "a bias of four axes that broadcasts to [B, H, T, S]".into()
    })?;
    with_axis(q, 3, value_len.clone())
}

fn attention(
    settings: &Attention,
    keys: Keys,
    [q, k, v]: [&[Dim]; 3],
    rest: &[&[Dim]],
    sinks: bool,
) -> Inferred<Vec<Dim>> {
    let needs = "q [T, H, D] with k [S, KV, D] and v [S, KV, Dv], where KV divides H";
    let ([rows, Dim::Fixed(heads), d @ Dim::Fixed(_)], [slots, Dim::Fixed(kv_heads), k_d]) = (q, k)
    else {
        return Err(needs.into());
    };
    let &[_, _, Dim::Fixed(stored)] = v else { return Err(needs.into()) };
    require(k[..2] == v[..2] && d == k_d && heads % kv_heads == 0, || needs.into())?;
    let value_dim = settings.value_dim.unwrap_or(stored);
    require((1..=stored).contains(&value_dim), || "a value_dim from 1 to Dv".into())?;
    let result = &with_axis(q, 2, value_dim)?;
    require(settings.chunk != Some(0), || "chunks of 1 or more".into())?;
    let is_valid_cap = |cap: f32| cap.is_normal() && cap > 0.0;
    require(settings.soft_cap.is_none_or(is_valid_cap), || "a soft_cap above 0".into())?;
    require(settings.scale.is_finite(), || "a finite scale".into())?;
    require(settings.window != Some(0), || "a window of 1 or more".into())?;
    require(!sinks || rest.last() == Some(&&q[1..2]), || "sinks [H]".into())?;
    match keys {
        Keys::Rows { causal } => {
            require(causal || settings.reach().is_none(), || {
                "a causal mask for a window or chunks".into()
            })?;
            shape_if(result, rows == slots, "as many rows in k and v as in q")
        }
        Keys::Paged { page_size } => {
            let whole_pages = slots.fixed().is_some_and(|len| len.is_multiple_of(page_size));
            require(whole_pages, || format!("state that is whole pages of {page_size}"))?;
            let fits = rest[0] == &q[..1] && rest[1] == &q[..1] && rest[2].len() == 2;
            shape_if(result, fits, "positions [T], sequences [T] and pages [N, P]")
        }
    }
}

fn check_groups(ExpertGroups { count, kept }: ExpertGroups, len: usize, k: usize) -> Inferred<()> {
    let size = len.checked_div(count).unwrap_or(0);
    require(size >= 2 && size * count == len, || format!("{count} equal groups of 2 or more"))?;
    require(kept <= count && k <= kept * size, || {
        format!("{k} or more scores in {kept} of {count} groups")
    })
}

fn convolve(dilation: usize, [state, x, weight]: [&[Dim]; 3]) -> Inferred<Vec<Dim>> {
    let fits = matches!((state, x, weight),
        ([_, Dim::Fixed(history @ ..=MAX_HISTORY), c], [_, x_c], [weight_c, Dim::Fixed(taps)])
        if c == x_c && c == weight_c && (taps - 1).checked_mul(dilation) == Some(*history));
    let needs = format!("state [S, N, C], [T, C] and [C, K], with N = (K - 1) * {dilation}");
    shape_if(x, fits, &format!("{needs} <= {MAX_HISTORY}"))
}

fn delta_rule([state, qkv, decay, beta]: [&[Dim]; 4]) -> Inferred<Vec<Dim>> {
    use Dim::Fixed;
    let needs = || "state [S, H, Dk, Dv] and [T, 2 * Hk * Dk + H * Dv], where Hk divides H".into();
    let (&[_, Fixed(heads), Fixed(key_len), Fixed(len)], [rows, Fixed(qkv_len)]) = (state, qkv)
    else {
        return Err(needs());
    };
    let keys = qkv_len.saturating_sub(heads * len);
    require(keys.is_multiple_of(2 * key_len) && heads.is_multiple_of(keys / (2 * key_len)), needs)?;
    require(key_len.is_multiple_of(4) && len.is_multiple_of(4) && key_len <= MAX_KEY_LEN, || {
        format!("Dk and Dv that divide by 4, with Dk <= {MAX_KEY_LEN}")
    })?;
    let shape = [rows.clone(), Fixed(heads), Fixed(len)];
    shape_if(&shape, decay == &shape[..2] && beta == decay, "log_decay and beta [T, H]")
}

fn selective_scan([state, xbc, dt, gate, ad]: [&[Dim]; 5]) -> Inferred<Vec<Dim>> {
    use Dim::Fixed;
    let needs = || "state [S, H, P, N] and [T, H * P + 2 * G * N], where G divides H".into();
    let (&[_, Fixed(heads), Fixed(head_dim), Fixed(len)], [rows, Fixed(xbc_len)]) = (state, xbc)
    else {
        return Err(needs());
    };
    let bc = xbc_len.saturating_sub(heads * head_dim);
    require(bc.is_multiple_of(2 * len) && heads.is_multiple_of(bc / (2 * len)), needs)?;
    require(head_dim.is_multiple_of(4) && len.is_multiple_of(4) && len <= MAX_KEY_LEN, || {
        format!("P and N that divide by 4, with N <= {MAX_KEY_LEN}")
    })?;
    let shape = [rows.clone(), Fixed(heads), Fixed(head_dim)];
    let fits = dt == &shape[..2] && gate == shape && ad == [Fixed(2), Fixed(heads)];
    shape_if(&shape, fits, "dt [T, H], gate [T, H, P] and ad [2, H]")
}

fn with_runs(result: Vec<Dim>, runs: [&[Dim]; 2]) -> Inferred<Vec<Dim>> {
    shape_if(&result, runs == [&result[..1]; 2], "from and to [T]")
}

fn blocks_in_page(PagedBlocks { len, page_size }: PagedBlocks) -> Inferred<usize> {
    let fits = page_size > 0 && page_size.is_multiple_of(len);
    require(fits, || format!("pages of whole blocks of {len}, not of {page_size}"))?;
    Ok(page_size / len)
}

fn top_blocks(blocks: PagedBlocks, [q, keys]: [&[Dim]; 2], table: &[&[Dim]]) -> Inferred<()> {
    let fits = matches!((q, keys), ([_, Dim::Fixed(heads), d @ Dim::Fixed(len)], [_, Dim::Fixed(1), k_d])
        if d == k_d && len.is_multiple_of(8) && heads * len <= MAX_INDEX_QUERY);
    require(fits, || {
        format!("[T, H, D] and [S, 1, D], where 8 divides D and H * D <= {MAX_INDEX_QUERY}")
    })?;
    let paged = Keys::Paged { page_size: blocks_in_page(blocks)? };
    attention(&Attention::new(1.0), paged, [q, keys, keys], table, false).map(drop)
}

fn expert_matmul(x: &[Dim], w: &[Dim], ids: &[Dim], bias: Option<&&[Dim]>) -> Option<Vec<Dim>> {
    let ([rows @ .., depth], [Dim::Fixed(..=MAX_EXPERTS), len, same_depth], [_, _]) = (x, w, ids)
    else {
        return None;
    };
    let fits = depth == same_depth
        && (rows == ids || rows == &ids[..1])
        && bias.is_none_or(|bias| *bias == &w[..2]);
    fits.then(|| [ids, std::slice::from_ref(len)].concat())
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Option<Vec<Dim>> {
    let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = longer.to_vec();
    for (dim, other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        match (&*dim, other) {
            (Dim::Fixed(1), _) => *dim = other.clone(),
            (_, Dim::Fixed(1)) => {}
            _ if dim == other => {}
            _ => return None,
        }
    }
    Some(shape)
}

fn with_axis(shape: &[Dim], axis: usize, len: impl Into<Dim>) -> Inferred<Vec<Dim>> {
    let mut shape = shape.to_vec();
    *shape.get_mut(axis).ok_or_else(|| format!("an axis {axis}"))? = len.into();
    Ok(shape)
}

/// Returns `shape` if the inputs fit, and otherwise `needs` as the error.
fn shape_if(shape: &[Dim], fits: bool, needs: &str) -> Inferred<Vec<Dim>> {
    require(fits, || needs.into()).map(|()| shape.to_vec())
}

fn require(holds: bool, message: impl FnOnce() -> String) -> Inferred<()> {
    if holds { Ok(()) } else { Err(message()) }
}
