{# Looks up rows of an f32 or f16 table. #}
{% extends "elementwise/map.wgsl" %}
{% block body %}
    var x = 0.0;
    if {{ ids }}[i0] < {{ entries }}u {
        let at = {{ ids }}[i0] * {{ strides[0] }}u + i1;
        x = {{ "unpack2x16float(" ~ table ~ "[at / 2u])[at % 2u]" if half else "bitcast<f32>(" ~ table ~ "[at])" }};
    }
    {{ output }}[index] = x;
{% endblock %}
