{# Matrix products for a few dozen rows, on NVIDIA's matrix units. Reading and decoding the weights
   takes most of the time, so they go to the matrix units through registers, with no barrier.

   A team is a subgroup, and has some fragments of 16 weight rows. A thread decodes a whole group of
   two of those rows, and four threads make a step of 128. The two rows are of the two matrices of a
   gated projection, or else 8 columns apart. Inputs come through the cache, 8 rows at a time. Teams
   divide the tile's columns, and also its depth, in SLICES. #}
enable f16;
{% from "lib/ptx.wgsl" import multiply_add %}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}
{% include "lib/halves.wgsl" %}
{{ multiply_add() }}
{% set fs, ns = range(fragments), range(tile_rows // 8) %}

const GROUPS = {{ groups }}u;
const STEPS = {{ steps }}u;
const SLICES = {{ slices }}u;
const SLICE_THREADS = THREADS / SLICES;

{% if slices > 1 %}
var<workgroup> partial: array<vec4<f32>, {{ fragments * tile_rows // 8 }}u * THREADS>;
{% endif %}

// Past the end of the depth the input is zeros, so any weights will do.
fn group_of(step: u32, lane: u32) -> u32 {
    return min(4u * step + lane % 4u, GROUPS - 1u);
}

fn left_operand(first: vec4<f16>, second: vec4<f16>) -> vec4<u32> {
    return vec4(bitcast<vec2<u32>>(first), bitcast<vec2<u32>>(second)).xzyw;
}

{% for segment in segments %}
{% set s, gated, format = loop.index0, segment.weights | length == 2, segment.weights[0].format.name %}
{% set columns = 8 if gated else 16 %}
{% macro load(u, step) %}
    {% for f in fs %}
    {% for side in range(2) %}
    next_{{ u }}_{{ f }}_{{ side }} = weights_{{ s }}_{{ side if gated else 0 }}(min(column + {{ f * columns + (0 if gated else 8 * side) }}u, {{ segment.columns - 1 }}u), group_of({{ step }}, lane));
    {% endfor %}
    {% endfor %}
{% endmacro %}
{% macro load_inputs(n) %}
    {% for i in range(4) %}
    let x_{{ n }}_{{ i }} = {{ prepared }}[start_{{ n }} + 16u * step + {{ 4 * i }}u];
    {% endfor %}
{% endmacro %}

fn project_{{ s }}(tile: u32, block: u32, thread: u32) {
    let lane = thread % 32u;
    let slice = thread / SLICE_THREADS;
    let column = (block * SLICE_THREADS + thread % SLICE_THREADS) / 32u * {{ fragments * columns }}u + lane / 4u;
    {% for u in range(ahead) %}
    {% for f in fs %}
    var next_{{ u }}_{{ f }}_0: Packed_{{ format }};
    var next_{{ u }}_{{ f }}_1: Packed_{{ format }};
    {% endfor %}
{{ load(u, "slice + " ~ u ~ "u * SLICES") }}
    {% endfor %}
    {% for n in ns %}
    let start_{{ n }} = input_row(output_row(tile, {{ 8 * n }}u + lane / 4u)) * 16u * STEPS + lane % 4u;
    let has_rows_{{ n }} = {{ "output_row(tile, " ~ 8 * n ~ "u) < " ~ rows if experts and n > 0 else "true" }};
    {% for f in fs %}
    var sums_{{ f }}_{{ n }} = vec4<f32>();
    {% endfor %}
    {% endfor %}
    {% if segment.weights[0].format.codebook %}
    stage_codebook_{{ format }}(thread);
    workgroupBarrier();
    {% endif %}

    for (var first = slice; first < STEPS; first += {{ ahead }}u * SLICES) {
        {% for u in range(ahead) %}
        {
            let step = first + {{ u }}u * SLICES;
            {% if u > 0 and steps % (ahead * slices) != 0 %}
            if step >= STEPS { break; }
            {% endif %}
{{ load_inputs(0) }}
            {% for f in fs %}
            {% for side in range(2) %}
            let w_{{ f }}_{{ side }} = halves_{{ format }}(next_{{ u }}_{{ f }}_{{ side }}, group_of(step, lane));
            {% endfor %}
            {% endfor %}
            if step + {{ ahead }}u * SLICES < STEPS {
{{ load(u, "step + " ~ ahead ~ "u * SLICES") }}
            }
            {% for n in ns %}
            if has_rows_{{ n }} {
{{ load_inputs(n) if n > 0 }}
                {% for k in range(8) %}
                {% for f in fs %}
                sums_{{ f }}_{{ n }} = native_multiply_add(left_operand(w_{{ f }}_0[{{ k }}], w_{{ f }}_1[{{ k }}]), x_{{ n }}_{{ k // 2 }}.{{ "zw" if k % 2 else "xy" }}, sums_{{ f }}_{{ n }}, lane);
                {% endfor %}
                {% endfor %}
            }
            {% endfor %}
        }
        {% endfor %}
    }

    {% if slices > 1 %}
    {% for n in ns %}
    {% for f in fs %}
    partial[{{ n * fragments + f }}u * THREADS + thread] = sums_{{ f }}_{{ n }};
    {% endfor %}
    {% endfor %}
    workgroupBarrier();
    {% endif %}
    // The slices take the fragments in turn.
    {% for n in ns %}
    {% for f in fs %}
    if slice == {{ (n * fragments + f) % slices }}u && has_rows_{{ n }} {
        {% if slices > 1 %}
        let at = {{ n * fragments + f }}u * THREADS + thread % SLICE_THREADS;
        sums_{{ f }}_{{ n }} = partial[at]{% for other in range(1, slices) %} + partial[at + {{ other }}u * SLICE_THREADS]{% endfor %};
        {% endif %}
        write_{{ s }}(tile, {{ 8 * n }}u + lane % 4u * 2u, column + {{ f * columns }}u, sums_{{ f }}_{{ n }});
    }
    {% endfor %}
    {% endfor %}
}

// Finishes a thread's sums, which are for row `i` of the tile and the next.
fn write_{{ s }}(tile: u32, i: u32, column: u32, sums: vec4<f32>) {
    {% for e, own in [[0, "xz"], [1, "yw"]] %}
    let row_{{ e }} = output_row(tile, i + {{ e }}u);
    let products_{{ e }} = {{ factors }}[input_row(row_{{ e }})] * sums.{{ own }};
    let first_{{ e }} = value_{{ s }}(row_{{ e }}, column, products_{{ e }}.x, products_{{ e }}.y);
    {% if not gated %}
    let second_{{ e }} = value_{{ s }}(row_{{ e }}, column + 8u, products_{{ e }}.y, 0.0);
    {% endif %}
    {% endfor %}
    {% for e in range(2) %}
    store_{{ s }}(row_{{ e }}, column, first_{{ e }});
    {% if not gated %}
    store_{{ s }}(row_{{ e }}, column + 8u, second_{{ e }});
    {% endif %}
    {% endfor %}
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
