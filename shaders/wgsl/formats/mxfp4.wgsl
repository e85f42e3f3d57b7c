{# Planes: nibbles; the exponents of four groups. #}
{% if part == "decode" %}
// A byte is 16 plus twice the 4-bit float. Doubled, the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12,
// which fit a nibble, so each operation serves eight weights and no table is read.
fn decode_mxfp4(packed: Packed_mxfp4, group: u32) -> Bytes {
    const ONES = vec4(0x11111111u);
    let codes = packed.p0 & (7u * ONES);
    let past_four = codes & (3u * ((codes >> vec4(2u)) & ONES));
    let two_if_seven = ((codes + ONES) >> vec4(2u)) & (2u * ONES);
    let sizes = codes + past_four + two_if_seven;
    let negative = sizes & (15u * ((packed.p0 >> vec4(3u)) & ONES));
    let low = ((sizes & vec4(NIBBLES)) | vec4(0x10101010u)) - 2u * (negative & vec4(NIBBLES));
    let high = (((sizes >> vec4(4u)) & vec4(NIBBLES)) | vec4(0x10101010u)) - ((negative >> vec4(3u)) & vec4(2u * NIBBLES));
    let power = vec2(bitcast<f32>(((packed.p1 >> (group % 4u * 8u)) & 255u) << 23u));
    return Bytes(low, high, 0.5 * power, 8.0 * power);
}
{% else %}
// Blocks of 17 bytes put rows and fields at odd offsets, so they are read byte by byte.
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    var bytes = 0u;
    for (var b = 0u; b < 4u; b++) {
        let at = select(17u * (4u * entry + b), 17u * entry + 1u + 4u * i + b, plane == 0u);
        bytes |= (short(at) & 255u) << (8u * b);
    }
    return bytes;
}
{% endif %}
