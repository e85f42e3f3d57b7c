{# The cosines and sines of RoPE. f32 cannot hold a large angle, so the angle is a fixed-point
   fraction of a circle, in which whole circles overflow and vanish. #}
{% extends "elementwise/map.wgsl" %}
{% block body %}
    var steps = vec2<u32>();
    {% for step in steps %}
    if i1 == {{ loop.index0 }}u { steps = vec2({{ step[0] }}u, {{ step[1] }}u); }
    {% endfor %}
    let position = {{ positions }}[i0];
    let fraction = position * steps.x + u32(f32(position) * f32(steps.y >> 8u) / 16777216.0);
    let angle = f32(bitcast<i32>(fraction)) * (6.283185307 / 4294967296.0);
    var factor = {{ scale }};
    {% if growth %}
    factor *= 1.0 + {{ growth[0] }} * log(1.0 + f32(position / {{ growth[1] }}u));
    {% endif %}
    {{ output }}[index + i0 * {{ strides[0] }}u] = factor * cos(angle);
    {{ output }}[index + (i0 + 1u) * {{ strides[0] }}u] = factor * sin(angle);
{% endblock %}
