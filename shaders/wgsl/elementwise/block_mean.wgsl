{# Averages the entries from the start of a slot's block up to that slot. #}
{% extends "elementwise/map.wgsl" %}
{% block body %}
    let slot = {{ slots }}[i0];
    let count = select(0u, slot % {{ len }}u + 1u, slot < {{ entries }}u);
    var mean = 0.0;
    for (var back = 0u; back < count; back++) {
        let at = (slot - back) * {{ strides[0] }}u + i1;
        mean += {{ "unpack2x16float(" ~ state ~ "[at / 2u])[at % 2u]" if half else "bitcast<f32>(" ~ state ~ "[at])" }};
    }
    {{ output }}[index] = mean / f32(max(count, 1u));
{% endblock %}
