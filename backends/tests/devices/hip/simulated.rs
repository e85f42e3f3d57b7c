//! The suites through the real backend, on the stand-in runtime.

use super::stand_in_card;
use crate::support::conform;

/// Where a generation's own instructions are: integer dots and matrices.
fn is_particular(case: &str) -> bool {
    ["project/q4_k/gated", "project/qkv of mixed types"].contains(&case)
        || case == "attention/paged/prefill"
}

#[test]
fn waves_of_32_conform() {
    let Some(card) = stand_in_card("gfx1100") else { return };
    conform(&(card as _), 0, |_| true);
}

#[test]
fn waves_of_64_conform() {
    let Some(card) = stand_in_card("gfx942") else { return };
    // `project/` has every format in the same kernels.
    conform(&(card as _), 0, |case| !(case.starts_with("experts/") && case.ends_with("/plain")));
}

#[test]
fn the_other_generations_conform() {
    for architecture in ["gfx1201", "gfx1030"] {
        let Some(card) = stand_in_card(architecture) else { return };
        conform(&(card as _), 0, is_particular);
    }
}

#[test]
fn the_plain_kernels_conform() {
    let Some(card) = stand_in_card("gfx1100") else { return };
    conform(&(card as _), 1, is_particular);
}
