{# Planes: nibbles; the scale and zero point of two groups. #}
{% if part == "decode" %}
fn decode_q4_z(packed: Packed_q4_z, group: u32) -> Bytes {
    let factors = unpack2x16float(packed.p1);
    let high = (packed.p0 >> vec4(4u)) & vec4(NIBBLES);
    return Bytes(packed.p0 & vec4(NIBBLES), high, factors.xx, factors.xx * factors.yy);
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 1u { return word(36u * entry); }
    return word(36u * (entry / 2u) + 4u + 16u * (entry % 2u) + 4u * i);
}
{% endif %}
