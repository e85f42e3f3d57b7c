{# Two planes hold a group's bytes in order. F8_BLOCK has a third, with the scale of four groups. #}
{% set scaled = format.name == "f8_block" %}
{% if part == "decode" %}
// In the place of an f16's fields, a byte's give a 256th of its value. Only NaN carries into the
// exponent's top bit.
fn widen_{{ format.name }}(word: u32) -> vec4<f32> {
    let bytes = vec2(word, word >> 8u);
    let sizes = bytes & vec2(0x007f007fu);
    let nans = (sizes + vec2(0x00010001u)) & vec2(0x00800080u);
    let halves = ((bytes & vec2(0x00800080u)) << vec2(8u)) | ((sizes | nans) << vec2(7u));
    let first = unpack2x16float(halves.x);
    let second = unpack2x16float(halves.y);
    return 256.0 * vec4(first.x, second.x, first.y, second.y);
}

fn floats_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Floats {
    return Floats(array({% for i in range(8) %}{{ "bitcast<f32>(packed.p2) * " if scaled }}widen_{{ format.name }}(packed.p{{ i // 4 }}[{{ i % 4 }}]), {% endfor %}));
}
{% elif scaled %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    if plane == 2u { return word(132u * entry + 128u); }
    return word(132u * (entry / 4u) + 32u * (entry % 4u) + 16u * plane + 4u * i);
}
{% else %}
// Rows may start at odd offsets, so they are read byte by byte.
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    var bytes = 0u;
    for (var b = 0u; b < 4u; b++) {
        bytes |= (short(32u * entry + 16u * plane + 4u * i + b) & 255u) << (8u * b);
    }
    return bytes;
}
{% endif %}
