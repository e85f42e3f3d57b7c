{# Planes: the low two bits of two groups, a word for each 16 weights; the third bits, where bit b
   of byte j belongs to weight 4 * b + j; the four scales of two groups, a byte each; the super-scales of
   two blocks. #}
{% if part == "decode" %}
fn decode_q3_k(packed: Packed_q3_k, group: u32) -> Bytes {
    let words = select(packed.p0.xy, packed.p0.zw, group % 2u == 1u);
    let low = vec4(packed.p1 << 2u, packed.p1 << 1u, packed.p1, packed.p1 >> 1u) & vec4(0x04040404u);
    let high = (vec4(packed.p1) >> vec4(2u, 3u, 4u, 5u)) & vec4(0x04040404u);
    let subscales = (vec2(packed.p2) >> (vec2(0u, 8u) + 16u * (group % 2u))) & vec2(63u);
    let scale = half_of(packed.p3, group / 8u) * (vec2<f32>(subscales) - 32.0);
    return Bytes(low | two_bit_bytes(words.x), high | two_bit_bytes(words.y), scale, 4.0 * scale);
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 3u { return pair(220u * entry + 108u, 220u * entry + 218u); }
    if plane == 1u { return top_bits(110u * (entry / 8u), entry % 8u); }
    let block = 110u * (entry / 4u);
    let quarter = entry % 4u;
    if plane == 0u { return two_bit_fields(block + 32u, 4u * quarter + i); }
    let lows = (word(block + 96u + quarter % 2u * 4u) >> (quarter / 2u * 4u)) & 0x0f0f0f0fu;
    return lows | (((word(block + 104u) >> (2u * quarter)) & 0x03030303u) << 4u);
}
{% endif %}
