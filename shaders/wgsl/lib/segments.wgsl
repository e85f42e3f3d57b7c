{# A segment is one projection, or the part of it whose weights are in one slab. #}
{% from "lib/macros.wgsl" import weight_reader %}
{% include "lib/math.wgsl" %}
{% include "lib/formats.wgsl" %}
{% for segment in segments %}
{% set s = loop.index0 %}
{% for weight in segment.weights %}
{{ weight_reader("weights_" ~ s ~ "_" ~ loop.index0, weight) }}
{% endfor %}

// It has no branch, so the loads of several calls can be in flight together.
fn value_{{ s }}(row: u32, column: u32, product_0: f32, product_1: f32) -> f32 {
    let i0 = min(row, {{ rows }} - 1u);
    let i1 = min(column, {{ segment.columns - 1 }}u) + {{ segment.first_column }}u;
    return {{ segment.value }};
}

fn store_{{ s }}(row: u32, column: u32, value: f32) {
    if row < {{ rows }} && column < {{ segment.columns }}u {
        {{ segment.output }}[row * {{ segment.row_len }}u + {{ segment.first_column }}u + column] = value;
    }
}

fn finish_{{ s }}(row: u32, column: u32, product_0: f32, product_1: f32) {
    store_{{ s }}(row, column, value_{{ s }}(row, column, product_0, product_1));
}
{% endfor %}
