{# MXFP4 and NVFP4. Planes: nibbles; the exponents of four groups, or for NVFP4 the four scales of two. #}
{% if part == "decode" %}
// A byte is 16 plus twice the 4-bit float. Doubled, the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
fn decode_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Bytes {
    {% if ptx %}
    const SIZES = vec2(0x03020100u, 0x0c080604u);
    {% for i in range(4) %}
    let found_{{ i }} = by_nibble(packed.p0[{{ i }}], SIZES, SIZES);
    let bytes_{{ i }} = 0x10101010u + found_{{ i }}[0] - found_{{ i }}[1];
    {% endfor %}
    {% for half, selectors in [["low", "0x6420u"], ["high", "0x7531u"]] %}
    let {{ half }} = vec4({% for i in range(4) %}native_permute(bytes_{{ i }}.x, bytes_{{ i }}.y, {{ selectors }}), {% endfor %});
    {% endfor %}
    {% else %}
    // The magnitudes fit a nibble, so each operation serves eight weights and no table is read.
    const ONES = vec4(0x11111111u);
    let codes = packed.p0 & (7u * ONES);
    let past_four = codes & (3u * ((codes >> vec4(2u)) & ONES));
    let two_if_seven = ((codes + ONES) >> vec4(2u)) & (2u * ONES);
    let sizes = codes + past_four + two_if_seven;
    let negative = sizes & (15u * ((packed.p0 >> vec4(3u)) & ONES));
    let low = ((sizes & vec4(NIBBLES)) | vec4(0x10101010u)) - 2u * (negative & vec4(NIBBLES));
    let high = (((sizes >> vec4(4u)) & vec4(NIBBLES)) | vec4(0x10101010u)) - ((negative >> vec4(3u)) & vec4(2u * NIBBLES));
    {% endif %}
    {% if format.name == "nvfp4" %}
    // In the place of an f16's fields, those of an E4M3 scale give a 256th of its value.
    let two = packed.p1 >> (group % 2u * 16u);
    let scale = 256.0 * unpack2x16float(((two & 0x7fu) << 7u) | ((two & 0x7f00u) << 15u));
    {% else %}
    let scale = vec2(bitcast<f32>(((packed.p1 >> (group % 4u * 8u)) & 255u) << 23u));
    {% endif %}
    return Bytes(low, high, 0.5 * scale, 8.0 * scale);
}
{% elif format.name == "nvfp4" %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 1u {
        // A scale of NaN stands for 0.
        var scales = word(36u * entry);
        for (var b = 0u; b < 32u; b += 8u) {
            if ((scales >> b) & 255u) == 127u { scales ^= 127u << b; }
        }
        return scales;
    }
    // In the file, 8 bytes hold 16 weights: first the low nibbles, then the high ones.
    let at = 36u * (entry / 2u) + 4u + 16u * (entry % 2u) + 4u * (i % 2u);
    let both = (vec2(word(at), word(at + 8u)) >> vec2(4u * (i / 2u))) & vec2(0x0f0f0f0fu);
    return both.x | (both.y << 4u);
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
