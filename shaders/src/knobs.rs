//! The fields of a [`Tuning`] that calibration tries on the user's own GPU.

use strata_core::Knob;

use crate::target::{Target, Tuning};

/// A field of [`Tuning`], with the name that users know it by and the values worth trying.
struct TunableField {
    name: &'static str,
    field: fn(&mut Tuning) -> &mut usize,
    choices: &'static [usize],
}

const fn tunable(
    name: &'static str,
    field: fn(&mut Tuning) -> &mut usize,
    choices: &'static [usize],
) -> TunableField {
    TunableField { name, field, choices }
}

/// The knobs that affect decode. Those that matter most come first.
const DECODE: [TunableField; 5] = [
    tunable("matvec_threads", |x| &mut x.matvec_threads, &[128, 256, 512]),
    tunable("busy_threads", |x| &mut x.busy_threads, &[1 << 15, 1 << 16, 1 << 17, 1 << 18]),
    tunable("matvec_unroll", |x| &mut x.matvec_unroll, &[1, 2, 4]),
    tunable("attention_splits", |x| &mut x.attention_splits, &[8, 16, 32]),
    tunable("attention_threads", |x| &mut x.attention_threads, &[128, 256]),
];

/// The knobs that affect prefill on a device without matrix units.
const PLAIN_PREFILL: [TunableField; 4] = [
    tunable("gemm_thread_rows", |x| &mut x.gemm_thread_tile[0], &[16, 32]),
    tunable("gemm_thread_columns", |x| &mut x.gemm_thread_tile[1], &[2, 4]),
    tunable("flash_thread_queries", |x| &mut x.flash_thread_tile[0], &[4, 8]),
    tunable("flash_thread_keys", |x| &mut x.flash_thread_tile[1], &[4, 8]),
];

/// The knobs that affect prefill on a device with matrix units.
const MATRIX_PREFILL: [TunableField; 5] = [
    tunable("gemm_row_fragments", |x| &mut x.gemm_fragments[0], &[2, 4]),
    tunable("gemm_column_fragments", |x| &mut x.gemm_fragments[1], &[2, 4]),
    tunable("gemm_row_teams", |x| &mut x.gemm_teams[0], &[2, 4]),
    tunable("flash_teams", |x| &mut x.flash_teams, &[2, 4, 8]),
    tunable("flash_block", |x| &mut x.flash_block, &[16, 32, 64]),
];

fn all() -> impl Iterator<Item = &'static TunableField> {
    DECODE.iter().chain(&PLAIN_PREFILL).chain(&MATRIX_PREFILL)
}

impl TunableField {
    fn get(&self, tuning: &Tuning) -> usize {
        *(self.field)(&mut tuning.clone())
    }
}

/// Returns the knobs of a target, with their values in `current`. The target's default is always
/// among a knob's choices.
pub(crate) fn list(target: &Target, current: &Tuning) -> Vec<Knob> {
    let knob = |field: &TunableField, is_for_prefill| {
        let mut choices = [field.choices, &[field.get(&target.tuning)]].concat();
        choices.sort_unstable();
        choices.dedup();
        Knob { name: field.name, value: field.get(current), choices, is_for_prefill }
    };
    let prefill =
        if target.matrices.is_some() { MATRIX_PREFILL.iter() } else { PLAIN_PREFILL.iter() };
    DECODE.iter().map(|x| knob(x, false)).chain(prefill.map(|x| knob(x, true))).collect()
}

/// Sets the knob of that name.
pub(crate) fn set(tuning: &mut Tuning, name: &str, value: usize) {
    for tunable in all().filter(|tunable| tunable.name == name) {
        *(tunable.field)(tuning) = value;
    }
}

/// Returns ` name=value` for each knob that differs from its default. It ends a kernel's name, so
/// that the gate remembers each tuning of a kernel separately.
pub(crate) fn name_suffix(tuning: &Tuning, default: &Tuning) -> String {
    let changed = all().filter(|x| x.get(tuning) != x.get(default));
    changed.map(|x| format!(" {}={}", x.name, x.get(tuning))).collect()
}
