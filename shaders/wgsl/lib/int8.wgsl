{# Reading an int8 KV cache, whose blocks are nine words: 32 signed bytes, then two bf16 scales. #}
{% macro int8_reader(name, cache) %}
// Loads eight bytes, and a word whose top half is their scale. This is separate from `int8_quad`, so
// that a kernel can do other work in between.
fn {{ name }}(octet: u32) -> vec3<u32> {
    let at = 2u * octet + octet / 4u;
    let scales = {{ cache }}[octet / 4u * 9u + 8u];
    return vec3({{ cache }}[at], {{ cache }}[at + 1u], select(scales, scales << 16u, octet % 4u < 2u));
}
{% endmacro %}

{% macro int8_quad(subgroup) %}
// Widens four bytes. A scale has so few bits that nothing is rounded, here or in f16.
fn int8_quad(bytes: u32, scale_bits: u32) -> vec4<f32> {
    let scale = bitcast<f32>(scale_bits & 0xffff0000u);
    {% if subgroup == 8 %}
    // Intel's GPUs convert bytes directly, and have no registers to spare for the constants.
    return vec4<f32>(bitcast<vec4<i32>>(vec4(bytes << 24u, bytes << 16u, bytes << 8u, bytes)) >> vec4(24u)) * scale;
    {% else %}
    // Each byte goes into the mantissa of 32768.0, since converting integers is slow on most GPUs.
    let moved = vec4(bytes << 8u, bytes, bytes >> 8u, bytes >> 16u);
    let raised = bitcast<vec4<f32>>((moved & vec4(0xff00u)) ^ vec4(0x47008000u));
    return fma(raised, vec4(scale), vec4(-32896.0 * scale));
    {% endif %}
}
{% endmacro %}
