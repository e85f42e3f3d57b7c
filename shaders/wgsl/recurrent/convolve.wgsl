{# A causal convolution. A thread takes one channel through CHUNK rows, with the rows before in
   registers. It starts HISTORY rows early, which fills them whatever the runs are. #}
{% include "lib/header.wgsl" %}
{% include "lib/math.wgsl" %}

const PADDING = 0xffffffffu;
const CHANNELS = {{ channels }}u;
const HISTORY = {{ history }}u;
const SLOTS = {{ slots }}u;
const CHUNK = {{ chunk }}u;
const PARTS = (CHANNELS + THREADS - 1u) / THREADS;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i1 = workgroup_index(id) % PARTS * THREADS + thread;
    let first = workgroup_index(id) / PARTS * CHUNK;
    if i1 >= CHANNELS { return; }
    {% for tap in range(taps) %}
    let weight_{{ tap }} = {{ weight }}[i1 * {{ taps }}u + {{ tap }}u];
    {% endfor %}
    {% for i in range(history) %}
    var x_{{ i }} = 0.0;
    {% endfor %}
    for (var i0 = max(first, HISTORY) - HISTORY; i0 < min(first + CHUNK, {{ rows }}); i0++) {
        let x_{{ history }} = {{ input }}[i0 * CHANNELS + i1];
        let start = {{ starts }}[i0];
        let end = {{ ends }}[i0];
        if start != PADDING {
            let at = min(start, SLOTS - 1u) * HISTORY * CHANNELS + i1;
            {% for i in range(history) %}
            x_{{ i }} = select(0.0, {{ before }}[at + {{ i }}u * CHANNELS], start < SLOTS);
            {% endfor %}
        }
        var product_0 = 0.0;
        {% for tap in range(taps) %}
        product_0 = fma(weight_{{ tap }}, x_{{ tap * dilation }}, product_0);
        {% endfor %}
        {% for i in range(history) %}
        x_{{ i }} = x_{{ i + 1 }};
        {% endfor %}
        if i0 >= first {
            {{ output }}[i0 * CHANNELS + i1] = {{ value }};
            if end < SLOTS {
                {% for i in range(history) %}
                {{ state }}[(end * HISTORY + {{ i }}u) * CHANNELS + i1] = x_{{ i }};
                {% endfor %}
            }
        }
    }
}
