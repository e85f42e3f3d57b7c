{# Picks elements of each row by their ids. #}
{% extends "elementwise/map.wgsl" %}
{% block body %}
    let place = {{ ids }}[index];
    {{ output }}[index] = select(0.0, {{ input }}[i0 * {{ len }}u + min(place, {{ len - 1 }}u)], place < {{ len }}u);
{% endblock %}
