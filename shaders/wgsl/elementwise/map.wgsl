{# Any op in which a thread can make one element alone: `value` of the indices i0, i1 and so on. #}
{% include "lib/header.wgsl" %}
{% include "lib/math.wgsl" %}
{% block functions %}{% endblock %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = workgroup_index(id) * THREADS + thread;
    let i0 = index / {{ strides[0] }}u;
    if i0 >= {{ rows }} { return; }
    {% for stride in strides[1:] %}
    let i{{ loop.index }} = index % {{ strides[loop.index0] }}u / {{ stride }}u;
    {% endfor %}
    {% block body %}
    {{ output }}[index] = {{ value }};
    {% endblock %}
}
