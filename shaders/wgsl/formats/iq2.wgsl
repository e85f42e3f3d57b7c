{# Planes: the low bytes of four entries; the signs, beneath IQ2_XXS's subscale or IQ2_XS's ninth bits;
   the scales of two blocks; for IQ2_XS, the subscales of four groups; for IQ2_S, the entries' top bits
   and the subscales, of two groups. #}
{% set name = format.name %}
{% if part == "decode" %}
fn decode_{{ name }}(packed: Packed_{{ name }}, group: u32) -> Bytes {
    var at = (vec4(packed.p0) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    {% if name == "iq2_xxs" %}
    let subscales = vec2(packed.p1 >> 28u);
    {% elif name == "iq2_xs" %}
    at |= (vec4(packed.p1) >> vec4(20u, 21u, 22u, 23u)) & vec4(256u);
    let subscales = (vec2(packed.p3 >> (group % 4u * 8u)) >> vec2(0u, 4u)) & vec2(15u);
    {% else %}
    let fields = packed.p3 >> (group % 2u * 16u);
    at |= (vec4(fields) << vec4(8u, 6u, 4u, 2u)) & vec4(768u);
    let subscales = (vec2(fields) >> vec2(8u, 12u)) & vec2(15u);
    {% endif %}
    let signs = {{ "packed.p1" if name == "iq2_s" else "even_signs(packed.p1)" }};
    return Bytes(
        {% for first in [0, 4] %}
        vec4(
            {% for quad in range(first, first + 4) %}
            with_signs(entry_{{ name }}(at[{{ quad // 2 }}] + {{ quad % 2 * (format.codebook.words // 2) }}u), signs, {{ quad }}u),
            {% endfor %}
        ),
        {% endfor %}
        0.125 * half_of(packed.p2, group / 8u) * vec2(odd(subscales.x), odd(subscales.y)),
        vec2<f32>(),
    );
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    const BLOCK = {{ {"iq2_xxs": 66, "iq2_xs": 74, "iq2_s": 82}[name] }}u;
    if plane == 2u { return pair(2u * BLOCK * entry, 2u * BLOCK * entry + BLOCK); }
    {% if name == "iq2_xxs" %}
    let at = BLOCK * (entry / 8u) + 2u + 8u * (entry % 8u);
    if plane == 0u { return word(at); }
    return signs_and_subscale(at + 4u);
    {% elif name == "iq2_xs" %}
    if plane == 3u { return word(BLOCK * (entry / 2u) + 66u + 4u * (entry % 2u)); }
    var lows = 0u;
    var ninths = 0u;
    var signs = 0u;
    for (var l = 0u; l < 4u; l++) {
        let fields = short(BLOCK * (entry / 8u) + 2u + 8u * (entry % 8u) + 2u * l);
        lows |= (fields & 255u) << (8u * l);
        ninths |= (fields & 256u) << (20u + l);
        signs |= (fields >> 9u) << (7u * l);
    }
    return select(sign_bits(signs, 7u) | ninths, lows, plane == 0u);
    {% else %}
    if plane == 3u {
        let at = BLOCK * (entry / 4u) + 66u + 2u * (entry % 4u);
        return byte_at(at) | (byte_at(at + 8u) << 8u) | (byte_at(at + 1u) << 16u) | (byte_at(at + 9u) << 24u);
    }
    let fields = word(BLOCK * (entry / 8u) + 2u + 32u * plane + 4u * (entry % 8u));
    return select(sign_bits(fields, 8u), fields, plane == 0u);
    {% endif %}
}
{% endif %}
