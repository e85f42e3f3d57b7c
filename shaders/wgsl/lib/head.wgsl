{% if matrices is defined %}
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

// A long grid is folded into two axes, since each holds only 65,535 workgroups.
fn unfold(id: vec3<u32>) -> u32 {
    return id.y * {{ fold }}u + id.x;
}
