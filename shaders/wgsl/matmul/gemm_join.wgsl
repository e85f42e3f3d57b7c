{# Adds up the products of a GEMM whose depth was split, in order, and applies the fused expression.
   A tile is one row, and a thread makes one element. #}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}

fn product(row: u32, column: u32) -> f32 {
    var sum = 0.0;
    {% for split in range(count) %}
    sum += {{ products }}[({{ split }}u * {{ rows }} + row) * {{ width }}u + column];
    {% endfor %}
    return sum;
}

{% for segment in segments %}
fn project_{{ loop.index0 }}(row: u32, block: u32, thread: u32) {
    let column = block * THREADS + thread;
    if column >= {{ segment.columns }}u { return; }
    let first = product(row, {{ segment.products[0] }}u + column);
    let second = {{ "product(row, " ~ segment.products[1] ~ "u + column)" if segment.products | length == 2 else "0.0" }};
    finish_{{ loop.index0 }}(row, column, first, second);
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
