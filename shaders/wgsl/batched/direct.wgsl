{# Pooling and grouped convolution: a thread goes through one window, for one channel of the output. #}
{% extends "elementwise/map.wgsl" %}
{% block functions %}
{% from "lib/window.wgsl" import declare %}
{{ declare(window) }}
{% endblock %}
{% block body %}
    {% set columns, depth = strides[2], window.channels // groups %}
    var product_0 = 0.0;
    var count = 0.0;
    for (var tap = 0u; tap < {{ window.size[0] * window.size[1] }}u; tap++) {
        let pixel = tap_pixel(index / {{ columns }}u, tap);
        if pixel == OUTSIDE { continue; }
        let first = pixel * {{ window.channels }}u + i3 / {{ columns // groups }}u * {{ depth }}u;
        {% if op == "conv" %}
        for (var c = 0u; c < {{ depth }}u; c++) {
            product_0 = fma({{ input }}[first + c], {{ weights }}[(tap * {{ depth }}u + c) * {{ columns }}u + i3], product_0);
        }
        {% elif op == "max" %}
        product_0 = select(max(product_0, {{ input }}[first]), {{ input }}[first], count == 0.0);
        {% else %}
        product_0 += {{ input }}[first];
        {% endif %}
        count += 1.0;
    }
    {{ output }}[index] = {{ value }}{{ " / max(count, 1.0)" if op == "mean" }};
{% endblock %}
