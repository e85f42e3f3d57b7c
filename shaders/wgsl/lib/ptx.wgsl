{# NVIDIA's instructions that WGSL lacks. CUDA takes each `native_` function from prelude/cuda.h.
   The bodies here compute the same, so that tests can run them on any device. #}

{% macro permute() %}
// PTX's `prmt`. Each of the low four nibbles of `selectors` picks one of eight bytes. A nibble whose
// top bit is set gives eight copies of that byte's top bit instead.
fn native_permute(low: u32, high: u32, selectors: u32) -> u32 {
    var word = 0u;
    for (var i = 0u; i < 4u; i++) {
        let selector = selectors >> (4u * i);
        let byte = (select(low, high, (selector & 4u) != 0u) >> (selector % 4u * 8u)) & 255u;
        word |= select(byte, byte / 128u * 255u, (selector & 8u) != 0u) << (8u * i);
    }
    return word;
}

// Looks up eight nibbles, and returns a byte for each. A nibble under 8 gives that byte of `first`
// and 0, and any other 0 and a byte of `second`. All bytes of the tables are under 128.
fn by_nibble(codes: u32, first: vec2<u32>, second: vec2<u32>) -> array<vec2<u32>, 2> {
    let flipped = codes ^ 0x88888888u;
    return array(
        {% for table, word in [["first", "codes"], ["second", "flipped"]] %}
        vec2(native_permute({{ table }}.x, {{ table }}.y, {{ word }}), native_permute({{ table }}.x, {{ table }}.y, {{ word }} >> 16u)),
        {% endfor %}
    );
}
{% endmacro %}

{% macro multiply_add() %}
// PTX's `mma.m16n8k16`, for a subgroup of 32. With `line = lane / 4`, four lanes hold in f16 the 16
// elements of rows `line` (x and z) and `line + 8` (y and w) of `left`, and of row `line` of `right`.
// `sums` gains the dot products of each of those left rows with the right rows `lane % 4 * 2` and
// the next.
fn native_multiply_add(left: vec4<u32>, right: vec2<u32>, sums: vec4<f32>, lane: u32) -> vec4<f32> {
    var result = sums;
    for (var i = 0u; i < 8u; i++) {
        let a = subgroupShuffle(left, lane / 4u * 4u + i % 4u);
        let b = subgroupShuffle(right, lane % 4u * 8u + i);
        let x = vec4(unpack2x16float(b.x), unpack2x16float(b.y));
        result[i / 4u] += dot(vec4(unpack2x16float(a.x), unpack2x16float(a.z)), x);
        result[i / 4u + 2u] += dot(vec4(unpack2x16float(a.y), unpack2x16float(a.w)), x);
    }
    return result;
}
{% endmacro %}
