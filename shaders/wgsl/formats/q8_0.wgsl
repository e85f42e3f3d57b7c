{# Planes: the first 16 bytes; the last 16; the scales of two groups. #}
{% if part == "decode" %}
fn decode_q8_0(packed: Packed_q8_0, group: u32) -> Bytes {
    return Bytes(packed.p0, packed.p1, vec2(half_of(packed.p2, group)), vec2<f32>());
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane < 2u { return word(34u * entry + 2u + 16u * plane + 4u * i); }
    return pair(68u * entry, 68u * entry + 34u);
}
{% endif %}
