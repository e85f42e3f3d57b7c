{# Defines `halves_FORMAT`, which dequantizes a group in f16, for each of `formats`. #}
// 32 weights. Each quad has them in the order 0, 2, 1, 3, which is the cheapest to make from bytes.
alias Halves = array<vec4<f16>, 8>;

// Returns 1024 plus each byte, after the bits in `flip` are inverted.
fn raised(word: u32, flip: u32) -> vec4<f16> {
    {% if ptx %}
    return bitcast<vec4<f16>>(vec2(native_permute(word ^ flip, 0x64u, 0x4240u), native_permute(word ^ flip, 0x64u, 0x4341u)));
    {% else %}
    return bitcast<vec4<f16>>((vec2(word, word >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x64006400u | (flip & 0x00ff00ffu)));
    {% endif %}
}

{% for format in formats %}
fn halves_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Halves {
    {% if format.quantized %}
    let w = decode_{{ format.name }}(packed, group);
    // Each byte goes into the mantissa of 1024. Its centre is subtracted exactly, and only then is
    // it scaled, so that f16 loses no precision to cancellation.
    let centre = vec4<f16>({{ 1024 + (128 if format.signed else format.centre) }}.0);
    let scale = vec2<f16>(w.scale);
    let rest = vec2<f16>({{ format.centre }}.0 * w.scale - w.shift);
    {% for i in range(8) %}
    let word_{{ i }} = w.{{ "low" if i < 4 else "high" }}[{{ i % 4 }}];
    let levels_{{ i }} = raised(word_{{ i }}, {{ "0x80808080u" if format.signed else "0u" }}) - centre;
    {% endfor %}
    return Halves(
        {% for i in range(8) %}
        {% if format.has_minimum %}
        fma(levels_{{ i }}, vec4(scale[{{ i // 4 }}]), vec4(rest[{{ i // 4 }}])),
        {% else %}
        levels_{{ i }} * vec4(scale[{{ i // 4 }}]),
        {% endif %}
        {% endfor %}
    );
    {% else %}
    let w = floats_{{ format.name }}(packed, group);
    return Halves({% for i in range(8) %}vec4<f16>(w.quads[{{ i }}].xzyw), {% endfor %});
    {% endif %}
}
{% endfor %}
