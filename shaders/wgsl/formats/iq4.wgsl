{# Planes: nibbles; for IQ4_NL, the scales of two groups; for IQ4_XS, the two words of a block's
   header as in the file. #}
{% set name = format.name %}
{% if part == "decode" %}
// The levels for the low nibbles of four bytes, and for their high ones.
fn levels_{{ name }}(codes: u32) -> vec2<u32> {
    let first = entry_{{ name }}(codes & 255u) + (entry_{{ name }}((codes >> 8u) & 255u) << 8u);
    let second = entry_{{ name }}((codes >> 16u) & 255u) + (entry_{{ name }}(codes >> 24u) << 8u);
    return vec2((first & 0xffffu) | (second << 16u), (first >> 16u) | (second & 0xffff0000u));
}

fn decode_{{ name }}(packed: Packed_{{ name }}, group: u32) -> Bytes {
    {% if name == "iq4_nl" %}
    let scale = half_of(packed.p1, group);
    {% else %}
    let subscales = ((packed.p2 >> (group % 8u * 4u)) & 15u) | ((packed.p1 >> (12u + group % 8u * 2u)) & 48u);
    let scale = half_of(packed.p1, 0u) * (f32(subscales) - 32.0);
    {% endif %}
    {% for i in range(4) %}
    let levels_{{ i }} = levels_{{ name }}(packed.p0[{{ i }}]);
    {% endfor %}
    return Bytes(
        {% for half in "xy" %}
        vec4({% for i in range(4) %}levels_{{ i }}.{{ half }}, {% endfor %}),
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
