{# Planes: nibbles; the header of eight groups as in the file; for Q5_K, the fifth bits, where
   bit b of byte j belongs to weight 4 * b + j. #}
{% set five = format.name == "q5_k" %}
{% if part == "decode" %}
fn decode_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Bytes {
    let fields = packed.p1.yzw >> vec3(8u * (group % 4u));
    let late = (vec2(fields.z, fields.z >> 4u) & vec2(15u)) | ((fields.xy >> vec2(2u)) & vec2(48u));
    let subscales = select(fields.xy & vec2(63u), late, group % 8u >= 4u);
    let factors = unpack2x16float(packed.p1.x) * vec2<f32>(subscales);
    var low = packed.p0 & vec4(NIBBLES);
    var high = (packed.p0 >> vec4(4u)) & vec4(NIBBLES);
    {% if five %}
    low |= (vec4(packed.p2) << vec4(4u, 3u, 2u, 1u)) & vec4(0x10101010u);
    high |= (vec4(packed.p2) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x10101010u);
    {% endif %}
    return Bytes(low, high, factors.xx, factors.yy);
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    const BLOCK = {{ 176 if five else 144 }}u;
    if plane == 1u { return word(BLOCK * entry + 4u * i); }
    let block = BLOCK * (entry / 8u);
    let group = entry % 8u;
    {% if five %}
    if plane == 2u { return top_bits(block + 16u, group); }
    {% endif %}
    return nibbles(block + BLOCK - 128u + group / 2u * 32u + 4u * i, group % 2u);
}
{% endif %}
