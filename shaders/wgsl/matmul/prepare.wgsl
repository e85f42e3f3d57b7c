{# Converts the input of a GEMM once, a row to a workgroup. `form` is one of:

   - "halves": f16, each quad in the order 0, 2, 1, 3. The groups of eight rows lie together, so
     that tiles load whole lines.
   - "interleaved": rows of such quads, in which each four groups are interleaved, two quads at a time.
   - "shuffled": rows of f16 in which each four groups are interleaved, two elements at a time.
   - "bytesper32": rows of groups, each as its bytes and then its scale and sums.
   - "floats": rows of f32. #}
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
    {% if experts %}
    // No tile has the rows of an expert without a slot.
    if {{ experts.slots }}[min({{ experts.ids }}[row], {{ experts.count - 1 }}u)] == 0xffffffffu { return; }
    {% endif %}
    var squares = 0.0;
    var largest = 0.0;
    for (var i = thread; i < {{ 2 * padded }}u; i += THREADS) {
        let run = read_run(row, i);
        squares += run.squares;
        largest = max(largest, run.largest);
    }
    let gain = {{ "f16_gain(row_max(largest, thread))" if form in ["halves", "interleaved", "shuffled"] else "1.0" }};
    let factor = norm_factor({{ "row_sum(squares, thread)" if norm else "0.0" }}) / gain;
    if thread == 0u { {{ factors }}[row] = factor; }

    {% if form == "bytesper32" %}
    for (var group = thread; group < GROUPS; group += THREADS) {
        let first = read_run(row, 2u * group);
        let second = read_run(row, 2u * group + 1u);
        let both = vec2(first.squares + second.squares, max(first.largest, second.largest));
        let low = round_run(Run(first.quads, both.x, both.y));
        let high = round_run(Run(second.quads, both.x, both.y));
        let sums = vec2(low.scale_and_sum.y, high.scale_and_sum.y);
        let at = (row * GROUPS + group) * 3u;
        {{ output }}[at] = low.bytes;
        {{ output }}[at + 1u] = high.bytes;
        {{ output }}[at + 2u] = bitcast<vec4<u32>>(vec4(low.scale_and_sum.x, sums.x + sums.y, sums));
    }
    {% else %}
    for (var i = thread; i < {{ 2 * padded }}u; i += THREADS) {
        let run = read_run(row, i);
        {% if shuffled %}
        {% for two in ["xy", "zw"] %}
        {{ output }}[(row * {{ 2 * padded }}u + i) * 2u + {{ loop.index0 }}u] = halves(
            gain * vec4(run.quads[0].{{ two }}, run.quads[1].{{ two }}),
            gain * vec4(run.quads[2].{{ two }}, run.quads[3].{{ two }}),
        );
        {% endfor %}
        {% elif form in ["halves", "interleaved"] %}
        {% if form == "halves" %}
        let at = ((row / 8u * GROUPS + i / 2u) * 8u + row % 8u) * 4u + i % 2u * 2u;
        {% else %}
        let at = row * {{ 4 * padded }}u + i / 8u * 16u + i % 2u * 8u + i / 2u % 4u;
        {% endif %}
        {{ output }}[at] = halves(gain * run.quads[0].xzyw, gain * run.quads[1].xzyw);
        {{ output }}[at + {{ 1 if form == "halves" else 4 }}u] = halves(gain * run.quads[2].xzyw, gain * run.quads[3].xzyw);
        {% else %}
        {% for quad in range(4) %}
        {{ output }}[(row * 2u * GROUPS + i) * 4u + {{ quad }}u] = bitcast<vec4<u32>>(run.quads[{{ quad }}]);
        {% endfor %}
        {% endif %}
    }
    {% endif %}
}
