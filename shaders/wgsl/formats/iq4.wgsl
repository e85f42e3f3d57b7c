{# Planes: nibbles; for IQ4_NL, the scales of two groups; for IQ4_XS, the two words of a block's
   header as in the file. #}
{% set name = format.name %}
{% if part == "decode" %}
// The level for the low nibble of each byte. Each bit in turn halves the candidates of all four.
fn levels_{{ name }}(codes: u32) -> u32 {
    // The levels plus 128: those of codes 0, 2, .. 14, and the steps from them to the odd codes.
    const LOWER = vec4(1u, 45u, 79u, 106u) * 0x01010101u;
    const UPPER = vec4(129u, 153u, 181u, 217u) * 0x01010101u;
    let bits = (vec4(codes) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x01010101u);
    let lower = LOWER + bits.x * vec4(23u, 18u, 14u, 12u);
    let upper = UPPER + bits.x * vec4(12u, 13u, 16u, 24u);
    let masks = 255u * bits;
    let four = lower ^ ((lower ^ upper) & masks.wwww);
    let two = four.xy ^ ((four.xy ^ four.zw) & masks.zz);
    return two.x ^ ((two.x ^ two.y) & masks.y) ^ 0x80808080u;
}

fn decode_{{ name }}(packed: Packed_{{ name }}, group: u32) -> Bytes {
    {% if name == "iq4_nl" %}
    let scale = half_of(packed.p1, group);
    {% else %}
    let steps = ((packed.p2 >> (group % 8u * 4u)) & 15u) | ((packed.p1 >> (12u + group % 8u * 2u)) & 48u);
    let scale = half_of(packed.p1, 0u) * (f32(steps) - 32.0);
    {% endif %}
    return Bytes(
        {% for shift in [0, 4] %}
        vec4({% for i in range(4) %}levels_{{ name }}(packed.p0[{{ i }}] >> {{ shift }}u), {% endfor %}),
        {% endfor %}
        vec2(scale),
        vec2<f32>(),
    );
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    {% if name == "iq4_nl" %}
    if plane == 0u { return word(18u * entry + 2u + 4u * i); }
    return pair(36u * entry, 36u * entry + 18u);
    {% else %}
    if plane == 0u { return word(136u * (entry / 8u) + 8u + 16u * (entry % 8u) + 4u * i); }
    return word(136u * entry + 4u * (plane - 1u));
    {% endif %}
}
{% endif %}
