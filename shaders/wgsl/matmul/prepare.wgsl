{# Converts the input of a GEMM once, a row to a workgroup. `form` is "halves" for matrix units,
   else "bytes" or "floats": the groups of eight rows lie together, so that tiles load whole lines.
   Or it is "shuffled": rows of f16 in which each four groups are interleaved, two elements at a time. #}
{% set shuffled = form == "shuffled" %}
{% from "lib/macros.wgsl" import team_reduce, f16_gain %}
{% include "lib/header.wgsl" %}
{% include "lib/inputs.wgsl" %}
{{ team_reduce("row_sum", "sum", "f32", threads, subgroup) }}
{{ team_reduce("row_max", "max", "f32", threads, subgroup) }}
{{ f16_gain() }}

fn halves(a: vec4<f32>, b: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_index(id);
    if row >= {{ rows }} { return; }
    var squares = 0.0;
    var largest = 0.0;
    for (var i = thread; i < {{ 2 * padded }}u; i += THREADS) {
        let run = read_run(row, i);
        squares += run.squares;
        largest = max(largest, run.largest);
    }
    let gain = {{ "f16_gain(row_max(largest, thread))" if form == "halves" or shuffled else "1.0" }};
    let factor = norm_factor({{ "row_sum(squares, thread)" if norm else "0.0" }}) / gain;
    if thread == 0u { {{ factors }}[row] = factor; }

    for (var i = thread; i < {{ 2 * padded }}u; i += THREADS) {
        let run = read_run(row, i);
        {% if shuffled %}
        {% for two in ["xy", "zw"] %}
        {{ output }}[(row * {{ 2 * padded }}u + i) * 2u + {{ loop.index0 }}u] = halves(
            gain * vec4(run.quads[0].{{ two }}, run.quads[1].{{ two }}),
            gain * vec4(run.quads[2].{{ two }}, run.quads[3].{{ two }}),
        );
        {% endfor %}
        {% else %}
        let at = ((row / 8u * GROUPS + i / 2u) * 8u + row % 8u) * {{ parts }}u;
        {% if form == "halves" %}
        {{ output }}[at + i % 2u * 2u] = halves(gain * run.quads[0], gain * run.quads[1]);
        {{ output }}[at + i % 2u * 2u + 1u] = halves(gain * run.quads[2], gain * run.quads[3]);
        {% elif form == "bytes" %}
        let rounded = round_run(run);
        {{ output }}[at + i % 2u] = rounded.bytes;
        {{ output }}[at + 2u + i % 2u] = bitcast<vec4<u32>>(vec4(rounded.scale_and_sum, 0.0, 0.0));
        {% else %}
        {% for quad in range(4) %}
        {{ output }}[at + i % 2u * 4u + {{ quad }}u] = bitcast<vec4<u32>>(run.quads[{{ quad }}]);
        {% endfor %}
        {% endif %}
        {% endif %}
    }
}
