{# Logits are dealt into segments of 16, such that neighbouring segments read neighbouring words. #}
const VOCABULARY = {{ vocabulary }}u;
const SEGMENTS = {{ segments }}u;
const NON_FINITE = 0xffffffffu;

fn id_in(segment: u32, i: u32) -> u32 {
    return i * SEGMENTS + segment;
}

// An integer that orders as the float does.
fn rank(x: f32) -> u32 {
    let bits = select(bitcast<u32>(x), 0u, x == 0.0);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

fn unrank(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u));
}

// Of two pairs of rank and id, the higher rank, or on a tie the lower id.
fn better(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y));
}
