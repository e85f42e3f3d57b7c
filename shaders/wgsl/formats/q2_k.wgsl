{# Planes: the bits of two groups, a word for each 16 weights; the four scales and minimums of two
   groups; the super-scales of a block. #}
{% if part == "decode" %}
fn decode_q2_k(packed: Packed_q2_k, group: u32) -> Bytes {
    let words = select(packed.p0.xy, packed.p0.zw, group % 2u == 1u);
    let subscales = vec2(packed.p1) >> (vec2(0u, 8u) + 16u * (group % 2u));
    let super_scales = unpack2x16float(packed.p2);
    let scale = super_scales.x * vec2<f32>(subscales & vec2(15u));
    let shift = super_scales.y * vec2<f32>((subscales >> vec2(4u)) & vec2(15u));
    return Bytes(two_bit_bytes(words.x), two_bit_bytes(words.y), scale, shift);
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 2u { return word(84u * entry + 80u); }
    let block = 84u * (entry / 4u);
    if plane == 1u { return word(block + 4u * (entry % 4u)); }
    return two_bit_fields(block + 16u, 4u * (entry % 4u) + i);
}
{% endif %}
