{# Joins the splits of an attention kernel, in order. A thread makes one element. #}
{% include "lib/header.wgsl" %}
{% include "lib/keys.wgsl" %}

const SPLITS = {{ splits }}u;
const BLOCK = {{ block }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = workgroup_index(id) * THREADS + thread;
    let head = index / VALUE_DIM;
    if head >= {{ rows }} * HEADS { return; }
    let end = end_of(head / HEADS);
    let start = {{ "first_of(head / HEADS)" if first_block == "of_row" else "0u" }};
    let used = min((end + BLOCK - 1u) / BLOCK - start / BLOCK, SPLITS);
    var highest = LOWEST;
    var total = 0.0;
    var sum = 0.0;
    // Eight loads are in flight at once. Splits that were not used hold anything.
    for (var first = 0u; first < used; first += 8u) {
        var top = highest;
        {% for i in range(8) %}
        let part_{{ i }} = head * SPLITS + min(first + {{ i }}u, used - 1u);
        let weights_{{ i }} = {{ split_weights }}[part_{{ i }}];
        let value_{{ i }} = {{ split_values }}[part_{{ i }} * VALUE_DIM + index % VALUE_DIM];
        top = max(top, weights_{{ i }}.x);
        {% endfor %}
        total *= exp2(highest - top);
        sum *= exp2(highest - top);
        highest = top;
        {% for i in range(8) %}
        let share_{{ i }} = select(0.0, exp2(weights_{{ i }}.x - top), first + {{ i }}u < used);
        total = fma(share_{{ i }}, weights_{{ i }}.y, total);
        sum = fma(share_{{ i }}, value_{{ i }}, sum);
        {% endfor %}
    }
    {{ output }}[index] = sum * normalizer(head % HEADS, highest, total);
}
