{# Defines `Packed_FORMAT`, `decode_FORMAT` and `floats_FORMAT` for each of `formats`. #}
// 32 quantized weights as bytes. Each half has a scale and a shift: weight = scale * byte - shift.
struct Bytes {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: vec2<f32>,
    shift: vec2<f32>,
}

struct Floats {
    quads: array<vec4<f32>, 8>,
}

const NIBBLES = 0x0f0f0f0fu;

// Returns one of the two f16 values in a word.
fn half_of(word: u32, which: u32) -> f32 {
    return unpack2x16float(word >> (16u * (which % 2u))).x;
}

// Expands sixteen fields of two bits to bytes. See `two_bit_fields` in repack.wgsl.
fn two_bit_bytes(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u);
}

// Dequantizes four bytes. It puts each in the mantissa of 32768.0, since converting integers is slow
// on most GPUs.
fn dequantize(word: u32, scale: f32, shift: f32) -> vec4<f32> {
    let moved = vec4(word << 8u, word, word >> 8u, word >> 16u);
    let raised = bitcast<vec4<f32>>((moved & vec4(0xff00u)) | vec4(0x47000000u));
    return fma(raised - 32768.0, vec4(scale), vec4(-shift));
}

{% if ptx %}
{% from "lib/ptx.wgsl" import permute %}
{{ permute() }}
{% endif %}
{% if codebooks %}
{% include "lib/codebooks.wgsl" %}
{% endif %}

{% for format in formats %}
struct Packed_{{ format.name }} {
    {% for plane in format.planes %}
    p{{ loop.index0 }}: {{ "vec4<u32>" if plane.words == 4 else "u32" }},
    {% endfor %}
}

{% with part = "decode" %}{% include "formats/" ~ format.file %}{% endwith %}

{% if format.quantized %}
fn floats_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Floats {
    var w = decode_{{ format.name }}(packed, group);
    {% if format.signed %}
    w = Bytes(w.low ^ vec4(0x80808080u), w.high ^ vec4(0x80808080u), w.scale, 128.0 * w.scale);
    {% endif %}
    return Floats(array(
        {% for i in range(8) %}
        dequantize(w.{{ "low" if i < 4 else "high" }}[{{ i % 4 }}], w.scale[{{ i // 4 }}], w.shift[{{ i // 4 }}]),
        {% endfor %}
    ));
}
{% endif %}
{% endfor %}
