{# Planes: nibbles; the scales of two groups. #}
{% if part == "decode" %}
fn decode_q4_0(packed: Packed_q4_0, group: u32) -> Bytes {
    let scale = vec2(half_of(packed.p1, group));
    return Bytes(packed.p0 & vec4(NIBBLES), (packed.p0 >> vec4(4u)) & vec4(NIBBLES), scale, 8.0 * scale);
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 0u { return word(18u * entry + 2u + 4u * i); }
    return pair(36u * entry, 36u * entry + 18u);
}
{% endif %}
