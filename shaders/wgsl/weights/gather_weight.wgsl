{# Looks up and decodes rows of one slab of a weight. A thread makes 32 elements. #}
{% from "lib/macros.wgsl" import weight_reader %}
{% include "lib/header.wgsl" %}
{% include "lib/formats.wgsl" %}
{{ weight_reader("weights", weight) }}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = (workgroup_index(id) * THREADS + thread) / {{ groups }}u;
    let group = (workgroup_index(id) * THREADS + thread) % {{ groups }}u;
    if row >= {{ rows }} { return; }
    let entry = {{ ids }}[row] - {{ first_entry }}u;
    var x = Floats();
    if entry < {{ entries }}u {
        x = floats_{{ weight.format.name }}(weights(entry, group), group);
    {% if first_entry > 0 %}
    } else {
        // The first slab's dispatch has written this row.
        return;
    {% endif %}
    }
    {% for i in range(32) %}
    if 32u * group + {{ i }}u < {{ len }}u { {{ output }}[row * {{ len }}u + 32u * group + {{ i }}u] = x.quads[{{ i // 4 }}][{{ i % 4 }}]; }
    {% endfor %}
}
