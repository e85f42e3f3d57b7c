{# Matrix products for many rows without matrix units: integer dots for quantized weights, f32
   otherwise. A tile is up to 64 rows by two sides of 32 weight rows; a thread has every 16th row
   and column. The sides are the two matrices of a gated projection, or else neighbouring columns. #}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}
{% include "lib/dot.wgsl" %}
{% set type = "Bytes" if integer else "Floats" %}

const GROUPS = {{ groups }}u;
// How many groups deep a tile is.
const DEPTH = {{ 2 if integer else 1 }}u;

// For each depth, 64 inputs and then 64 weights. Parts lie apart, to avoid bank conflicts.
var<workgroup> staged: array<vec4<u32>, DEPTH * {{ 3 if integer else 8 }}u * 128u>;

fn stage_group(i: u32, group: {{ type }}) {
    {% if integer %}
    staged[i] = group.low;
    staged[i + 256u] = group.high;
    staged[i + 512u] = bitcast<vec4<u32>>(vec4(group.scale, group.shift));
    {% else %}
    {% for quad in range(8) %}
    staged[i + {{ 128 * quad }}u] = bitcast<vec4<u32>>(group.quads[{{ quad }}]);
    {% endfor %}
    {% endif %}
}

fn staged_group(i: u32) -> {{ type }} {
    {% if integer %}
    let factors = bitcast<vec4<f32>>(staged[i + 512u]);
    return Bytes(staged[i], staged[i + 256u], factors.xy, factors.zw);
    {% else %}
    return Floats(array({% for quad in range(8) %}bitcast<vec4<f32>>(staged[i + {{ 128 * quad }}u]), {% endfor %}));
    {% endif %}
}

fn input_group(row: u32, group: u32) -> {{ type }} {
    if group >= GROUPS { return {{ type }}(); }
    let at = ((row / 8u * GROUPS + group) * 8u + row % 8u) * {{ parts }}u;
    {% if integer %}
    let low = bitcast<vec4<f32>>({{ prepared }}[at + 2u]);
    let high = bitcast<vec4<f32>>({{ prepared }}[at + 3u]);
    return Bytes({{ prepared }}[at], {{ prepared }}[at + 1u], vec2(low.x, high.x), vec2(low.y, high.y));
    {% else %}
    return Floats(array({% for quad in range(8) %}bitcast<vec4<f32>>({{ prepared }}[at + {{ quad }}u]), {% endfor %}));
    {% endif %}
}

{% for segment in segments %}
{% set s, gated = loop.index0, segment.weights | length == 2 %}
{% set decode = ("decode_" if integer else "floats_") ~ segment.weights[0].format.name %}
fn project_{{ s }}(tile: u32, block: u32, thread: u32) {
    const COLUMNS = {{ 32 if gated else 64 }}u;
    let own_input = input_row(output_row(tile, thread % TILE_ROWS));
    {% for m in range(tile_rows // 16) %}
    var sums_{{ m }} = vec4<f32>();
    {% endfor %}
    for (var first = 0u; first < GROUPS; first += DEPTH) {
        if thread < DEPTH * 128u {
            let group = first + thread / 128u;
            let column = min(block * COLUMNS + thread % COLUMNS, {{ segment.columns - 1 }}u);
            let stored = min(group, GROUPS - 1u);
            if thread % 128u < 64u {
                stage_group(thread, input_group(own_input, group));
            {% if gated %}
            } else if thread % 64u >= 32u {
                stage_group(thread, {{ decode }}(weights_{{ s }}_1(column, stored), stored));
            {% endif %}
            } else {
                stage_group(thread, {{ decode }}(weights_{{ s }}_0(column, stored), stored));
            }
        }
        workgroupBarrier();
        for (var at = 0u; at < DEPTH * 128u; at += 128u) {
            {% for n in range(4) %}
            let w_{{ n }} = staged_group(at + 64u + {{ 16 * n }}u + thread % 16u);
            {% endfor %}
            {% for m in range(tile_rows // 16) %}
            let x_{{ m }} = staged_group(at + {{ 16 * m }}u + thread / 16u);
            sums_{{ m }} = vec4({% for n in range(4) %}dot_group(w_{{ n }}, x_{{ m }}, sums_{{ m }}[{{ n }}]), {% endfor %});
            {% endfor %}
        }
        workgroupBarrier();
    }
    let column = block * COLUMNS + thread % 16u;
    {% for m in range(tile_rows // 16) %}
    {
        let row = output_row(tile, {{ 16 * m }}u + thread / 16u);
        let sums = sums_{{ m }} * {{ factors }}[input_row(row)];
        {% for n in range(2 if gated else 4) %}
        finish_{{ s }}(row, column + {{ 16 * n }}u, sums[{{ n }}], {{ "sums[" ~ (n + 2) ~ "]" if gated else "0.0" }});
        {% endfor %}
    }
    {% endfor %}
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
