{# F32, F16 and BF16: the planes hold a group's bytes in order. #}
{% if part == "decode" %}
fn floats_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Floats {
    return Floats(array(
        {% for i in range(8) %}
        {% set a, b = "packed.p" ~ i // 2 ~ "[" ~ i % 2 * 2 ~ "]", "packed.p" ~ i // 2 ~ "[" ~ (i % 2 * 2 + 1) ~ "]" %}
        {% if format.name == "f32" %}
        bitcast<vec4<f32>>(packed.p{{ i }}),
        {% elif format.name == "f16" %}
        vec4(unpack2x16float({{ a }}), unpack2x16float({{ b }})),
        {% else %}
        bitcast<vec4<f32>>(vec4({{ a }} << 16u, {{ a }} & 0xffff0000u, {{ b }} << 16u, {{ b }} & 0xffff0000u)),
        {% endif %}
        {% endfor %}
    ));
}
{% else %}
fn repacked(plane: u32, entry: u32, i: u32) -> u32 {
    return word(16u * (entry * {{ format.planes | length }}u + plane) + 4u * i);
}
{% endif %}
