{# Defines `dot_group`, which adds the dot product of 32 weights and 32 inputs to `sum`. Every
   rounding is spelt out, so that a row gets the same bits from each variant of a kernel. #}
{% if integer %}
fn dot_16(a: vec4<u32>, b: vec4<u32>) -> f32 {
    return f32(dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w));
}

// An input's `shift` holds its sums.
fn dot_group(w: Bytes, x: Bytes, sum: f32) -> f32 {
    let scale = w.scale * x.scale;
    let scaled = fma(scale.y, dot_16(w.high, x.high), fma(scale.x, dot_16(w.low, x.low), sum));
    {% if formats | rejectattr("signed") | list %}
    return fma(-w.shift.y, x.shift.y, fma(-w.shift.x, x.shift.x, scaled));
    {% else %}
    return scaled;
    {% endif %}
}
{% else %}
fn dot_group(w: Floats, x: Floats, sum: f32) -> f32 {
    var sums = vec4(sum, 0.0, 0.0, 0.0);
    {% for i in range(8) %}
    sums = fma(w.quads[{{ i }}], x.quads[{{ i }}], sums);
    {% endfor %}
    return (sums.x + sums.y) + (sums.z + sums.w);
}
{% endif %}
