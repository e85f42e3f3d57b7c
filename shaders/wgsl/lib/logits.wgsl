{# Logits are interleaved among segments of 16, so that neighbouring segments read neighbouring words. #}
const VOCABULARY = {{ vocabulary }}u;
const SEGMENTS = {{ segments }}u;
const NON_FINITE = 0xffffffffu;

fn id_in(segment: u32, i: u32) -> u32 {
    return i * SEGMENTS + segment;
}

{% include "lib/rank.wgsl" %}

// Returns the pair of rank and id that has the higher rank, or on a tie the lower id.
fn better(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y));
}
