{# Reductions, softmax and norms: a team of threads for each run of LEN elements, STRIDE apart. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/header.wgsl" %}
{% include "lib/math.wgsl" %}
{{ team_reduce("team_sum", "sum", "f32", team, subgroup) }}
{{ team_reduce("team_max", "max", "f32", team, subgroup) }}

const TEAM = {{ team }}u;
const LEN = {{ len }}u;
const STRIDE = {{ stride }}u;

{# Runs `statement` on each element `x` that the thread has, with `batch` loads in flight at once. #}
{% macro each(statement) %}
    for (var start = thread % TEAM; start < LEN; start += {{ batch }}u * TEAM) {
        {% for j in range(batch) %}
        let x_{{ j }} = {{ input }}[first + min(start + {{ j * team }}u, LEN - 1u) * STRIDE];
        {% endfor %}
        {% for j in range(batch) %}
        if start + {{ j * team }}u < LEN {
            let i = start + {{ j * team }}u;
            let x = x_{{ j }};
            {{ statement }};
        }
        {% endfor %}
    }
{% endmacro %}
{% macro reduce(name, join, term) %}
    var {{ name }} = {{ "0.0" if join == "sum" else input ~ "[first]" }};
{{ each(name ~ " += " ~ term if join == "sum" else name ~ " = max(" ~ name ~ ", " ~ term ~ ")") }}
    {{ name }} = team_{{ join }}({{ name }}, thread);
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let wanted = workgroup_index(id) * (THREADS / TEAM) + thread / TEAM;
    let run = min(wanted, {{ rows }} - 1u);
    let first = run / STRIDE * LEN * STRIDE + run % STRIDE;
    {% if op == "softmax" %}
{{ reduce("highest", "max", "x") }}
{{ reduce("total", "sum", "exp(x - highest)") }}
    if wanted != run { return; }
{{ each(output ~ "[first + i] = exp(x - highest) / total") }}
    {% elif norm %}
    {% if op == "layer_norm" %}
{{ reduce("mean", "sum", "x") }}
    mean /= f32(LEN);
    {% else %}
    let mean = 0.0;
    {% endif %}
{{ reduce("squares", "sum", "(x - mean) * (x - mean)") }}
    let factor = inverseSqrt(squares / f32(LEN) + {{ norm.eps }});
    if wanted != run { return; }
    {% for stride in norm.strides[:-1] %}
    let i{{ loop.index0 }} = run{% if not loop.first %} % {{ norm.strides[loop.index0 - 1] // len }}u{% endif %} / {{ stride // len }}u;
    {% endfor %}
    for (var start = thread % TEAM; start < LEN; start += {{ batch }}u * TEAM) {
        {% for j in range(batch) %}
        var y_{{ j }}: f32;
        {
            {% set i = "i" ~ (norm.strides | length - 1) %}
            let {{ i }} = min(start + {{ j * team }}u, LEN - 1u);
            let product_0 = ({{ input }}[first + {{ i }}] - mean) * factor * {{ norm.weight }}[{{ i }}];
            y_{{ j }} = {{ norm.value }};
        }
        {% endfor %}
        {% for j in range(batch) %}
        if start + {{ j * team }}u < LEN { {{ output }}[first + start + {{ j * team }}u] = y_{{ j }}; }
        {% endfor %}
    }
    {% else %}
{{ reduce("result", "max" if op == "max" else "sum", "x") }}
    if wanted == run && thread % TEAM == 0u { {{ output }}[run] = result{{ " / f32(LEN)" if op == "mean" }}; }
    {% endif %}
}
