{# What every kernel starts with: its bindings, and the constants that all share. #}
{% if matrix_size is defined %}
enable f16;
enable wgpu_cooperative_matrix;
// Conditions that come from memory are uniform here, though naga cannot prove it.
diagnostic(off, derivative_uniformity);
{% endif %}
{% for binding in bindings %}
@group(0) @binding({{ loop.index0 }}) var<storage, {{ binding.access }}> {{ binding.name }}: array<{{ binding.element }}>;
{% endfor %}
{% if rows_vary %}
@group(0) @binding({{ bindings | length }}) var<uniform> row_count: u32;
{% endif %}

const THREADS = {{ threads }}u;
const LOWEST = -3.0e38;

// Returns a workgroup's index in a linear grid, which takes two axes because one holds only 65,535.
fn workgroup_index(id: vec3<u32>) -> u32 {
    return id.y * {{ grid_width }}u + id.x;
}
