//! The parts of a [`Tuning`] that are worth trying on the user's own card.

use strata_core::task::Task;
use strata_core::{Kernels, Knob, Result, Spec};

use crate::{Layout, Shaders, Tuning};

struct Setting {
    name: &'static str,
    field: fn(&mut Tuning) -> &mut usize,
    choices: &'static [usize],
}

const fn setting(
    name: &'static str,
    field: fn(&mut Tuning) -> &mut usize,
    choices: &'static [usize],
) -> Setting {
    Setting { name, field, choices }
}

/// Those that matter most come first.
const DECODE: [Setting; 5] = [
    setting("matvec_threads", |x| &mut x.matvec_threads, &[128, 256, 512]),
    setting("busy_threads", |x| &mut x.busy_threads, &[1 << 15, 1 << 16, 1 << 17, 1 << 18]),
    setting("matvec_unroll", |x| &mut x.matvec_unroll, &[1, 2, 4]),
    setting("attention_splits", |x| &mut x.attention_splits, &[8, 16, 32]),
    setting("attention_threads", |x| &mut x.attention_threads, &[128, 256]),
];

/// Only a device with matrix units has these.
const PREFILL: [Setting; 5] = [
    setting("gemm_row_fragments", |x| &mut x.gemm_fragments[0], &[2, 4]),
    setting("gemm_column_fragments", |x| &mut x.gemm_fragments[1], &[2, 4]),
    setting("gemm_row_teams", |x| &mut x.gemm_teams[0], &[2, 4]),
    setting("flash_teams", |x| &mut x.flash_teams, &[2, 4, 8]),
    setting("flash_block", |x| &mut x.flash_block, &[16, 32, 64]),
];

impl Kernels for Shaders {
    fn weight_bytes(&self, weight: &Spec) -> Result<usize> {
        Ok(Layout::new(weight, self.target())?.bytes(weight.rows()))
    }

    fn scratch(&self, task: &Task) -> Result<Vec<usize>> {
        Ok(self.recipe(task, 0)?.map(|recipe| recipe.scratch).unwrap_or_default())
    }

    fn knobs(&self) -> Vec<Knob> {
        let (mut now, mut usual) = (self.tuning().clone(), self.target().tuning.clone());
        let prefill = PREFILL.iter().filter(|_| self.target().matrices.is_some());
        let settings = DECODE.iter().map(|x| (x, false)).chain(prefill.map(|x| (x, true)));
        let knobs = settings.map(|(&Setting { name, field, choices }, is_for_prefill)| {
            let mut choices = [choices, &[*field(&mut usual)]].concat();
            choices.sort_unstable();
            choices.dedup();
            Knob { name, value: *field(&mut now), choices, is_for_prefill }
        });
        knobs.collect()
    }

    fn set_knob(&self, knob: &str, value: usize) -> Result<()> {
        Knob::check(&self.knobs(), knob, value)?;
        for setting in DECODE.iter().chain(&PREFILL).filter(|setting| setting.name == knob) {
            *(setting.field)(&mut self.tuning()) = value;
        }
        Ok(())
    }
}

/// How `tuning` differs from `usual`. It goes in a kernel's name, by which the gate remembers it.
pub(crate) fn changes(tuning: &Tuning, usual: &Tuning) -> String {
    let (mut tuning, mut usual) = (tuning.clone(), usual.clone());
    let changed = DECODE.iter().chain(&PREFILL).filter_map(|Setting { name, field, .. }| {
        let value = *field(&mut tuning);
        (value != *field(&mut usual)).then(|| format!(" {name}={value}"))
    });
    changed.collect()
}
