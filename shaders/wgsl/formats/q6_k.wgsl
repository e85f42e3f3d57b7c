{# Planes: nibbles; the top two bits of two groups, a word for each 16 weights; the four scales of
   two groups; the scales of two blocks. #}
{% if part == "decode" %}
fn decode_q6_k(packed: Packed_q6_k, group: u32) -> Bytes {
    let tops = select(packed.p1.xy, packed.p1.zw, group % 2u == 1u);
    let low = vec4(tops.x << 4u, tops.x << 2u, tops.x, tops.x >> 2u) & vec4(0x30303030u);
    let high = vec4(tops.y << 4u, tops.y << 2u, tops.y, tops.y >> 2u) & vec4(0x30303030u);
    let subscales = bitcast<vec2<i32>>(vec2(packed.p2) << (vec2(24u, 16u) - 16u * (group % 2u))) >> vec2(24u);
    let scale = half_of(packed.p3, group / 8u) * vec2<f32>(subscales);
    return Bytes(low | (packed.p0 & vec4(NIBBLES)), high | ((packed.p0 >> vec4(4u)) & vec4(NIBBLES)), scale, 32.0 * scale);
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 3u { return pair(420u * entry + 208u, 420u * entry + 418u); }
    if plane == 2u { return word(210u * (entry / 4u) + 192u + 4u * (entry % 4u)); }
    if plane == 1u { return two_bit_fields(210u * (entry / 4u) + 128u, 4u * (entry % 4u) + i); }
    let start = 210u * (entry / 8u) + 64u * (entry % 8u / 4u) + 32u * (entry % 2u);
    return nibbles(start + 4u * i, entry % 4u / 2u);
}
{% endif %}
