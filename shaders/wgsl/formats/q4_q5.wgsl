{# Planes: nibbles; the scales of two groups, or for Q4_1 and Q5_1 the scale and minimum of one;
   for Q5, the fifth bits, where bit b of byte j belongs to weight 4 * b + j. #}
{% set five, minimum = format.name in ["q5_0", "q5_1"], format.name in ["q4_1", "q5_1"] %}
{% if part == "decode" %}
fn decode_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Bytes {
    var low = packed.p0 & vec4(NIBBLES);
    var high = (packed.p0 >> vec4(4u)) & vec4(NIBBLES);
    {% if five %}
    low |= (vec4(packed.p2) << vec4(4u, 3u, 2u, 1u)) & vec4(0x10101010u);
    high |= (vec4(packed.p2) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x10101010u);
    {% endif %}
    {% if minimum %}
    let factors = unpack2x16float(packed.p1);
    return Bytes(low, high, factors.xx, -factors.yy);
    {% else %}
    let scale = vec2(half_of(packed.p1, group));
    return Bytes(low, high, scale, {{ 16 if five else 8 }}.0 * scale);
    {% endif %}
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    const BLOCK = {{ 18 + (4 if five else 0) + (2 if minimum else 0) }}u;
    if plane == 0u { return word(BLOCK * entry + BLOCK - 16u + 4u * i); }
    {% if five %}
    if plane == 2u {
        let fifths = word(BLOCK * entry + BLOCK - 20u);
        var bits = 0u;
        for (var k = 0u; k < 32u; k++) {
            bits |= ((fifths >> k) & 1u) << (k % 4u * 8u + k / 4u);
        }
        return bits;
    }
    {% endif %}
    {% if minimum %}
    return word(BLOCK * entry);
    {% else %}
    return pair(2u * BLOCK * entry, 2u * BLOCK * entry + BLOCK);
    {% endif %}
}
{% endif %}
