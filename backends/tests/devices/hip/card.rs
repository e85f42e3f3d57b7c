//! The suites on a real card, where there is one.

use crate::support::conform;

#[test]
fn a_real_card_conforms() {
    for card in super::real_cards() {
        conform(&(card.clone() as _), 0, |_| true);
        conform(&(card as _), 1, |_| true);
    }
}
