{# A segment is one projection, or the part of it whose weights are in one slab. #}
{% from "lib/macros.wgsl" import weight_reader %}
{% include "lib/math.wgsl" %}
{% include "lib/formats.wgsl" %}
{% for segment in segments %}
{% set s = loop.index0 %}
{% for weight in segment.weights %}
{{ weight_reader("weights_" ~ s ~ "_" ~ loop.index0, weight) }}
{% endfor %}

fn finish_{{ s }}(i0: u32, column: u32, product_0: f32, product_1: f32) {
    if i0 >= {{ rows }} || column >= {{ segment.columns }}u { return; }
    let i1 = column + {{ segment.first_column }}u;
    {{ segment.output }}[i0 * {{ segment.row_len }}u + i1] = {{ segment.value }};
}
{% endfor %}
