{# Planes: the low bytes of the entries of two groups; the signs, beneath IQ3_XXS's subscale; the scales
   of two blocks; for IQ3_S, the ninth bits of four groups, and the subscales of a block. #}
{% set name = format.name %}
{% if part == "decode" %}
fn decode_{{ name }}(packed: Packed_{{ name }}, group: u32) -> Bytes {
    let words = select(packed.p0.xy, packed.p0.zw, group % 2u == 1u);
    var low = (vec4(words.x) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    var high = (vec4(words.y) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    {% if name == "iq3_xxs" %}
    let signs = even_signs(packed.p1);
    let factor = 0.25 * odd(packed.p1 >> 28u);
    {% else %}
    let ninths = vec4(packed.p3 >> (group % 4u * 8u));
    low |= (ninths << vec4(8u, 7u, 6u, 5u)) & vec4(256u);
    high |= (ninths << vec4(4u, 3u, 2u, 1u)) & vec4(256u);
    let signs = packed.p1;
    let factor = odd((packed.p4 >> (group % 8u * 4u)) & 15u);
    {% endif %}
    return Bytes(
        vec4({% for i in range(4) %}with_signs(entry_{{ name }}(low[{{ i }}]), signs, {{ i }}u), {% endfor %}),
        vec4({% for i in range(4) %}with_signs(entry_{{ name }}(high[{{ i }}]), signs, {{ 4 + i }}u), {% endfor %}),
        vec2(factor * half_of(packed.p2, group / 8u)),
        vec2<f32>(),
    );
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    const BLOCK = {{ 98 if name == "iq3_xxs" else 110 }}u;
    if plane == 0u { return word(BLOCK * (entry / 4u) + 2u + 16u * (entry % 4u) + 4u * i); }
    if plane == 2u { return pair(2u * BLOCK * entry, 2u * BLOCK * entry + BLOCK); }
    {% if name == "iq3_xxs" %}
    return signs_and_subscale(BLOCK * (entry / 8u) + 66u + 4u * (entry % 8u));
    {% else %}
    if plane == 3u { return word(BLOCK * (entry / 2u) + 66u + 4u * (entry % 2u)); }
    if plane == 4u { return word(BLOCK * entry + 106u); }
    return sign_bits(word(BLOCK * (entry / 8u) + 74u + 4u * (entry % 8u)), 8u);
    {% endif %}
}
{% endif %}
