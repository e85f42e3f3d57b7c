{# Adds up the sums of the workgroups that shared the depth of a tile, and applies the epilogue. #}
{% extends "elementwise/map.wgsl" %}
{% block body %}
    var product_0 = 0.0;
    for (var split = 0u; split < {{ splits }}u; split++) {
        product_0 += {{ sums }}[split * {{ rows }} * {{ strides[0] }}u + index];
    }
    {{ output }}[index] = {{ value }};
{% endblock %}
