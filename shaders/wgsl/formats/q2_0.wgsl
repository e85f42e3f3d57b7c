{# Planes: the bits of two groups, a word for each 16 weights; the scales of two blocks. #}
{% if part == "decode" %}
fn decode_q2_0(packed: Packed_q2_0, group: u32) -> Bytes {
    let words = select(packed.p0.xy, packed.p0.zw, group % 2u == 1u);
    let scale = vec2(half_of(packed.p1, group / 2u));
    return Bytes(two_bit_bytes(words.x), two_bit_bytes(words.y), scale, scale);
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 1u { return pair(36u * entry, 36u * entry + 18u); }
    let in_order = word(18u * entry + 2u + 4u * i);
    var bits = 0u;
    for (var k = 0u; k < 16u; k++) {
        bits |= ((in_order >> (2u * k)) & 3u) << (k % 4u * 8u + k / 4u * 2u);
    }
    return bits;
}
{% endif %}
