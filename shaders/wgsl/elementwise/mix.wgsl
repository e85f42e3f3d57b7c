{# Sums the outputs of a row's experts, each times its weight. #}
{% extends "elementwise/map.wgsl" %}
{% block body %}
    var product_0 = 0.0;
    {% for i in range(k) %}
    product_0 = fma({{ weights }}[i0 * {{ k }}u + {{ i }}u], {{ input }}[(i0 * {{ k }}u + {{ i }}u) * {{ strides[0] }}u + i1], product_0);
    {% endfor %}
    {{ output }}[index] = {{ value }};
{% endblock %}
