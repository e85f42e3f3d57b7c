//! Expressions of named sizes, against the same arithmetic on numbers.

use strata_core::conformance::random::Rng;
use strata_core::{Dim, SizeExpr, Sizes};

/// Returns a random expression, and its value where `a` and `b` have these numbers.
fn random(rng: &mut Rng, depth: usize, [a, b]: [i64; 2]) -> (SizeExpr, i64) {
    let number = rng.i64(1..9);
    if depth == 0 {
        let named = |name| SizeExpr::from(&Dim::from(name));
        return [(named("a"), a), (named("b"), b), (number.into(), number)][rng.usize(..3)].clone();
    }
    let [(x, m), (y, n)] = [depth - 1, depth / 2].map(|depth| random(rng, depth, [a, b]));
    let (result, value) = match rng.u8(..4) {
        0 => (x.plus(&y), m + n),
        1 => (x.minus(&y), m - n),
        2 => (x.times(&y), m * n),
        _ => (x.over(&number.into()), m.div_euclid(number)),
    };
    // It may be too long.
    result.map_or((x, m), |result| (result, value))
}

#[test]
fn an_expression_has_the_value_of_its_arithmetic() {
    let mut rng = Rng::with_seed(0);
    for _ in 0..1000 {
        let [a, b] = [rng.usize(1..40), rng.usize(1..40)];
        let (x, value) = random(&mut rng, 4, [a as i64, b as i64]);
        assert_eq!(x.at(&Sizes::new().with("a", a).with("b", b)).unwrap(), value, "{x}");
        assert!(x.lowest().is_none_or(|lowest| lowest <= value), "{x}");
        let (y, _) = random(&mut rng, 1, [1, 1]);
        if let (Ok(product), None) = (x.times(&y), y.constant()) {
            assert_eq!(product.over(&y).unwrap(), x, "{y}");
        }
    }
}
