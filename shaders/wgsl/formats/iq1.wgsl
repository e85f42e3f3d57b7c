{# A group is 48 bits: four entries of 11, then for IQ1_S its subscale and delta, and for IQ1_M a
   delta for each entry. Planes: the first 32 bits; the last 16 of two groups; for IQ1_S, the scales
   of two blocks; for IQ1_M, two that each have the subscales of four groups and a byte of the scale. #}
{% set name = format.name %}
{% if part == "decode" %}
// A byte is 4 * (level + 1), so the delta of an eighth is half a unit.
fn decode_{{ name }}(packed: Packed_{{ name }}, group: u32) -> Bytes {
    let rest = packed.p1 >> (group % 2u * 16u);
    let at = vec4(packed.p0, packed.p0 >> 11u, (packed.p0 >> 22u) | (rest << 10u), rest >> 1u) & vec4(2047u);
    let entries = vec4({% for i in range(4) %}entry_{{ name }}(at[{{ i }}]), {% endfor %});
    var first = entries & vec4(NIBBLES);
    var second = (entries >> vec4(4u)) & vec4(NIBBLES);
    {% if name == "iq1_s" %}
    let scale = 0.25 * half_of(packed.p2, group / 8u) * vec2(odd((rest >> 12u) & 7u));
    let shift = select(3.5, 4.5, (rest & 0x8000u) != 0u) * scale;
    {% else %}
    let ups = 0x01010101u * ((vec4(rest) >> vec4(12u, 13u, 14u, 15u)) & vec4(1u));
    first |= ups;
    second |= ups;
    let subscales = select(packed.p2, packed.p3, group % 8u >= 4u) >> (group % 4u * 6u);
    let super_scale = 0.25 * half_of((packed.p2 >> 24u) | ((packed.p3 >> 24u) << 8u), 0u);
    let scale = super_scale * vec2(odd(subscales & 7u), odd((subscales >> 3u) & 7u));
    let shift = 4.5 * scale;
    {% endif %}
    return Bytes(vec4(first.x, second.x, first.y, second.y), vec4(first.z, second.z, first.w, second.w), scale, shift);
}
{% else %}
fn group_bits(group: u32) -> vec2<u32> {
    {% if name == "iq1_s" %}
    let lows = word(50u * (group / 8u) + 2u + 4u * (group % 8u));
    let fields = short(50u * (group / 8u) + 34u + 2u * (group % 8u));
    let tops = vec4(fields) >> vec4(0u, 3u, 6u, 9u);
    let tail = fields & 0xf000u;
    {% else %}
    let lows = word(56u * (group / 8u) + 4u * (group % 8u));
    let tops = vec4(short(56u * (group / 8u) + 32u + 2u * (group % 8u))) >> vec4(0u, 4u, 8u, 12u);
    let ups = (~tops & vec4(8u)) << vec4(9u, 10u, 11u, 12u);
    let tail = ups.x | ups.y | ups.z | ups.w;
    {% endif %}
    let at = ((vec4(lows) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u)) | ((tops & vec4(7u)) << vec4(8u));
    return vec2(at.x | (at.y << 11u) | (at.z << 22u), (at.z >> 10u) | (at.w << 1u) | tail);
}

fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 0u { return group_bits(entry).x; }
    if plane == 1u { return group_bits(2u * entry).y | (group_bits(2u * entry + 1u).y << 16u); }
    {% if name == "iq1_s" %}
    return pair(100u * entry, 100u * entry + 50u);
    {% else %}
    let fields = word(56u * entry + 40u + 4u * plane);
    let subscales = (fields & 0xfffu) | ((fields >> 4u) & 0xfff000u);
    return subscales | ((fields & 0xf000u) << 12u) | (fields & 0xf0000000u);
    {% endif %}
}
{% endif %}
