//! The suites on a real card, where there is one.

use crate::support::conform;

#[test]
fn no_call_reaches_outside_a_buffer_of_a_real_card() {
    for card in super::real_cards() {
        crate::bounds::check(&(card.clone() as _)).unwrap();
        crate::bounds::launch_with_wild_ids(&*card, crate::support::suite_tasks()).unwrap();
    }
}

#[test]
fn a_real_card_conforms() {
    for card in super::real_cards() {
        conform(&(card.clone() as _), 0, |_| true);
        conform(&(card as _), 1, |_| true);
    }
}
