{# Defines how a matmul kernel reads the weights and writes the output of each segment. A segment is
   one projection, or the part of it whose weights are in one slab. #}
{% from "lib/macros.wgsl" import weight_reader %}
{% include "lib/math.wgsl" %}
{% include "lib/formats.wgsl" %}

const TILE_ROWS = {{ tile_rows }}u;

// Which part of the depth the workgroup has, if that is split.
var<private> depth_split: u32;
const SPLIT_GROUPS = {{ (groups + splits - 1) // splits }}u;

fn first_group() -> u32 {
    return {{ "depth_split * SPLIT_GROUPS" if splits > 1 else "0u" }};
}

fn end_group() -> u32 {
    return min(first_group() + SPLIT_GROUPS, {{ groups }}u);
}

{% if experts %}
var<private> expert: u32;
// The expert's slot in the stack of weights.
var<private> expert_slot: u32;

fn expert_of(tile: u32) -> u32 {
    return {{ experts.tiles ~ "[tile * (TILE_ROWS + 1u)]" if experts.tiles else "min(" ~ experts.ids ~ "[tile], " ~ (experts.count - 1) ~ "u)" }};
}
{% elif heads %}
// The head that all rows of the tile belong to.
var<private> tile_head: u32;
{% endif %}

// Returns the output's row for row `i` of a tile. It may be past the end.
fn output_row(tile: u32, i: u32) -> u32 {
    {% if experts and experts.tiles %}
    return {{ experts.tiles }}[tile * (TILE_ROWS + 1u) + 1u + min(i, TILE_ROWS - 1u)];
    {% elif heads %}
    return (tile / {{ heads }}u * TILE_ROWS + i) * {{ heads }}u + tile_head;
    {% else %}
    return tile * TILE_ROWS + i;
    {% endif %}
}

fn input_row(row: u32) -> u32 {
    return min(row, {{ rows }} - 1u){% if experts %} / {{ experts.choices_per_input }}u{% endif %};
}

{% for segment in segments %}
{% set s = loop.index0 %}
{% set first_row = "(expert_slot - " ~ segment.experts[0] ~ "u) * " ~ segment.row_len ~ "u" if experts else ("tile_head * " ~ segment.row_len ~ "u" if heads else "0u") %}
{% for weight in segment.weights %}
{{ weight_reader("weights_" ~ s ~ "_" ~ loop.index0, weight, first_row) }}
{% endfor %}

// Applies the fused expression. It has no branch, so the loads of several calls can be in flight together.
fn value_{{ s }}(row: u32, column: u32, product_0: f32, product_1: f32) -> f32 {
    let i0 = min(row, {{ rows }} - 1u);
    let i1 = min(column, {{ segment.columns - 1 }}u) + {{ segment.first_column }}u;
    let row_len = {{ segment.row_len }}u;
    return {{ segment.value }};
}

{% set index = ("(depth_split * " ~ rows ~ " + row)" if splits > 1 else "row") ~ " * " ~ segment.row_len ~ "u + " ~ segment.first_column ~ "u + column" %}
{% if in_quads %}
fn store_quad_{{ s }}(row: u32, column: u32, values: vec4<f32>) {
    if row < {{ rows }} && column < {{ segment.columns }}u {
        {{ segment.output }}[({{ index }}) / 4u] = values;
    }
}
{% else %}
fn store_{{ s }}(row: u32, column: u32, value: f32) {
    if row < {{ rows }} && column < {{ segment.columns }}u {
        {{ segment.output }}[{{ index }}] = value;
    }
}

fn store_quad_{{ s }}(row: u32, column: u32, values: vec4<f32>) {
    {% for i in range(4) %}
    store_{{ s }}(row, column + {{ i }}u, values[{{ i }}]);
    {% endfor %}
}

fn finish_{{ s }}(row: u32, column: u32, product_0: f32, product_1: f32) {
    store_{{ s }}(row, column, value_{{ s }}(row, column, product_0, product_1));
}
{% endif %}
{% endfor %}
