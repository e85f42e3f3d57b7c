{# Planes: nibbles, in the order of the weights; for IQ4_NL, the scales of two groups; for IQ4_XS, the
   two words of a block's header as in the file. #}
{% set name = format.name %}
{% if part == "decode" %}
// Returns the levels of eight weights.
fn levels_{{ name }}(codes: u32) -> vec2<u32> {
    {% if ptx %}
    // The magnitudes of the eight negative levels, and the eight positive ones.
    let found = by_nibble(codes, vec2(0x4153687fu, 0x0a162331u), vec2(0x26190d01u, 0x71594535u));
    return (0x80808080u + found[1] - found[0]) ^ vec2(0x80808080u);
    {% else %}
    let bytes = (vec4(codes) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    return vec2(entry_{{ name }}(bytes.x), entry_{{ name }}(bytes.z)) + (vec2(entry_{{ name }}(bytes.y), entry_{{ name }}(bytes.w)) << vec2(16u));
    {% endif %}
}

fn decode_{{ name }}(packed: Packed_{{ name }}, group: u32) -> Bytes {
    {% if name == "iq4_nl" %}
    let scale = half_of(packed.p1, group);
    {% else %}
    let subscales = ((packed.p2 >> (group % 8u * 4u)) & 15u) | ((packed.p1 >> (12u + group % 8u * 2u)) & 48u);
    let scale = half_of(packed.p1, 0u) * (f32(subscales) - 32.0);
    {% endif %}
    let low = vec4(levels_{{ name }}(packed.p0.x), levels_{{ name }}(packed.p0.y));
    let high = vec4(levels_{{ name }}(packed.p0.z), levels_{{ name }}(packed.p0.w));
    return Bytes(low, high, vec2(scale), vec2<f32>());
}
{% else %}
// Returns word `i` of a group's nibbles. In the file, the first 16 are the low ones of 16 bytes.
fn codes_in_order(start: u32, i: u32) -> u32 {
    let at = start + 8u * (i % 2u);
    let bytes = (vec2(word(at), word(at + 4u)) >> vec2(4u * (i / 2u))) & vec2(0x0f0f0f0fu);
    let pairs = (bytes | (bytes >> vec2(4u))) & vec2(0x00ff00ffu);
    let fours = (pairs | (pairs >> vec2(8u))) & vec2(0xffffu);
    return fours.x | (fours.y << 16u);
}

fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    {% if name == "iq4_nl" %}
    if plane == 0u { return codes_in_order(18u * entry + 2u, i); }
    return pair(36u * entry, 36u * entry + 18u);
    {% else %}
    if plane == 0u { return codes_in_order(136u * (entry / 8u) + 8u + 16u * (entry % 8u), i); }
    return word(136u * entry + 4u * (plane - 1u));
    {% endif %}
}
{% endif %}
