{# Matrix products for many rows without matrix units: integer dots for quantized weights, f32
   otherwise.

   A thread has a few rows of weights, which it decodes straight into its registers, and multiplies
   them with every row of the tile. So only the inputs pass through workgroup memory, where all
   threads read the same address, and an expert's tile skips the rows that it lacks. #}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}
{% set ns, ms = range(thread_columns), range(tile_rows) %}
{% set sharers = threads // tile_rows %}
{% set loads = range(depth * parts // sharers) %}

const GROUPS = {{ groups }}u;
// The quads of a converted group of inputs.
const PARTS = {{ parts }}u;
// How many groups of each row a stage holds.
const DEPTH = {{ depth }}u;
// How many threads stage one row.
const SHARERS = {{ sharers }}u;
const STAGE = TILE_ROWS * DEPTH * PARTS;

var<workgroup> staged: array<vec4<u32>, 2u * STAGE>;

{% if integer %}
// A sum of integers that starts from the bits of this float is that float plus the sum, so it needs
// no conversion. Scales have so few bits that their products with it are exact.
const RAISED = 12582912.0;

struct Inputs {
    low: vec4<u32>,
    high: vec4<u32>,
    // The scale of the bytes, and their sums after scaling: of all, then of each half.
    factors: vec4<f32>,
}

fn staged_inputs(at: u32) -> Inputs {
    return Inputs(staged[at], staged[at + 1u], bitcast<vec4<f32>>(staged[at + 2u]));
}

fn dot_16(a: vec4<u32>, b: vec4<u32>, sum: i32) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn scaled(raised: i32, scale: f32) -> f32 {
    return fma(bitcast<f32>(raised), scale, -RAISED * scale);
}

{% for format in formats %}
fn operand_{{ format.name }}(packed: Packed_{{ format.name }}, group: u32) -> Bytes {
    var w = decode_{{ format.name }}(packed, group);
    {% if not format.signed and not format.has_minimum %}
    // Centring the bytes here saves a shift for every row.
    const LIFT = vec4({{ 128 - format.centre }}u * 0x01010101u);
    w.low = (w.low + LIFT) ^ vec4(0x80808080u);
    w.high = (w.high + LIFT) ^ vec4(0x80808080u);
    {% endif %}
    return w;
}

fn add_dot_{{ format.name }}(w: Bytes, x: Inputs, sum: f32) -> f32 {
    let low = dot_16(w.low, x.low, bitcast<i32>(RAISED));
    {% if format.has_two_scales %}
    let high = dot_16(w.high, x.high, bitcast<i32>(RAISED));
    let added = fma(scaled(high, w.scale.y), x.factors.x, fma(scaled(low, w.scale.x), x.factors.x, sum));
    return {{ "fma(-w.shift.y, x.factors.w, fma(-w.shift.x, x.factors.z, added))" if format.has_minimum else "added" }};
    {% else %}
    let added = fma(scaled(dot_16(w.high, x.high, low), w.scale.x), x.factors.x, sum);
    return {{ "fma(-w.shift.x, x.factors.y, added)" if format.has_minimum else "added" }};
    {% endif %}
}
{% endfor %}
{% else %}
fn staged_inputs(at: u32) -> Floats {
    return Floats(array({% for quad in range(8) %}bitcast<vec4<f32>>(staged[at + {{ quad }}u]), {% endfor %}));
}

fn add_dot(w: Floats, x: Floats, sum: f32) -> f32 {
    var added = 0.0;
    {% for quad in range(8) %}
    {% for c in "xyzw" %}
    added = fma(w.quads[{{ quad }}].{{ c }}, x.quads[{{ quad }}].{{ c }}, added);
    {% endfor %}
    {% endfor %}
    return sum + added;
}
{% endif %}

{% macro load_inputs(group) %}
    {% for i in loads %}
    inputs_{{ i }} = {{ prepared }}[own_input + min(({{ group }}) * PARTS + thread % SHARERS + {{ i }}u * SHARERS, GROUPS * PARTS - 1u)];
    {% endfor %}
{% endmacro %}

{% for segment in segments %}
{% set s, matrices, format = loop.index0, segment.weights | length, segment.weights[0].format.name %}
{% macro load_weights(n, group) %}weights_{{ s }}_{{ n % matrices }}(min(column + {{ n // matrices }}u * THREADS, {{ segment.columns - 1 }}u), {{ group }}){% endmacro %}
fn project_{{ s }}(tile: u32, block: u32, thread: u32) {
    let column = block * {{ thread_columns // matrices }}u * THREADS + thread;
    let own_input = input_row(output_row(tile, thread / SHARERS)) * GROUPS * PARTS;
    let end = end_group();
    // An expert's rows come first in its tile.
    var used_rows = 0u;
    {% for m in range(0, tile_rows, 4) %}
    if output_row(tile, {{ m }}u) < {{ rows }} { used_rows = {{ m + 4 }}u; }
    {% endfor %}
    {% for n in ns %}
    {% if integer %}
    var packed_{{ n }} = {{ load_weights(n, "first_group()") }};
    {% endif %}
    {% for m in ms %}
    var sum_{{ m }}_{{ n }} = 0.0;
    {% endfor %}
    {% endfor %}
    {% for i in loads %}
    var inputs_{{ i }}: vec4<u32>;
    {% endfor %}
{{ load_inputs("first_group()") }}
    {% if codebook_words and segment.weights[0].format.codebook %}
    stage_codebook_{{ format }}(thread);
    {% endif %}

    var stage = 0u;
    for (var first = first_group(); first < end; first += DEPTH) {
        {# AMD's compiler keeps a vector that is only ever copied whole in memory, so it is taken apart. #}
        {% for i in loads %}
        staged[stage + thread / SHARERS * DEPTH * PARTS + thread % SHARERS + {{ i }}u * SHARERS] = inputs_{{ i }}.xyzw;
        {% endfor %}
        workgroupBarrier();
{{ load_inputs("first + DEPTH") }}
        for (var group = first; group < min(first + DEPTH, end); group++) {
            {% for n in ns %}
            {% if integer %}
            let w_{{ n }} = operand_{{ format }}(packed_{{ n }}, group);
            packed_{{ n }} = {{ load_weights(n, "min(group + 1u, GROUPS - 1u)") }};
            {% else %}
            let w_{{ n }} = floats_{{ format }}({{ load_weights(n, "group") }}, group);
            {% endif %}
            {% endfor %}
            let at = stage + (group - first) * PARTS;
            {# Floats go in small blocks, so that a compiler does not load more rows than its registers
               hold. With `continue` instead of `if`, AMD's would merge the blocks. #}
            {% for some in ms | batch(4 if integer else 2) %}
            {{ "if used_rows > " ~ some[0] ~ "u " if (experts or not integer) and not loop.first }}{
                {% for m in some %}
                let x_{{ m }} = staged_inputs(at + {{ m }}u * DEPTH * PARTS);
                {% for n in ns %}
                sum_{{ m }}_{{ n }} = add_dot{{ "_" ~ format if integer }}(w_{{ n }}, x_{{ m }}, sum_{{ m }}_{{ n }});
                {% endfor %}
                {% endfor %}
            }
            {% endfor %}
        }
        stage = STAGE - stage;
    }

    {% for four in ms | batch(4) %}
    if used_rows > {{ four[0] }}u {
        {% for m in four %}
        let row_{{ m }} = output_row(tile, {{ m }}u);
        let factor_{{ m }} = {{ factors }}[input_row(row_{{ m }})];
        {% for n in range(0, thread_columns, matrices) %}
        let result_{{ m }}_{{ n }} = value_{{ s }}(row_{{ m }}, column + {{ n // matrices }}u * THREADS, factor_{{ m }} * sum_{{ m }}_{{ n }}, factor_{{ m }} * sum_{{ m }}_{{ n + matrices - 1 }});
        {% endfor %}
        {% endfor %}
        {% for m in four %}
        {% for n in range(0, thread_columns, matrices) %}
        store_{{ s }}(row_{{ m }}, column + {{ n // matrices }}u * THREADS, result_{{ m }}_{{ n }});
        {% endfor %}
        {% endfor %}
    }
    {% endfor %}
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
