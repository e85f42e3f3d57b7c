{# Joins two tensors along an axis. #}
{% extends "elementwise/map.wgsl" %}
{% block body %}
    if i1 < {{ first_len }}u {
        {{ output }}[index] = {{ first }}[i0 * {{ first_len }}u + i1];
    } else {
        {{ output }}[index] = {{ second }}[i0 * {{ strides[0] - first_len }}u + i1 - {{ first_len }}u];
    }
{% endblock %}
