{# Arrays in workgroup memory that cooperative matrices are loaded from and stored to.
   `staged_bytes` in src/kernels/matrices.rs gives their sizes. #}

{# Declares the aliases of the matrices, and their sizes. #}
{% macro declare_types() %}
alias Left = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, A>;
alias Right = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, B>;
alias Sums = coop_mat{{ matrix_size }}x{{ matrix_size }}<f32, C>;

const SIZE = {{ matrix_size }}u;
// The quads in a row of a matrix.
const QUADS = SIZE / 4u;
{% endmacro %}

{# Declares an array of `rows` rows of `quads` quads, with `load_NAME` and `store_NAME` for one quad.
   Rows are padded to avoid bank conflicts. In fragment order, the rows of each column of matrices
   lie together instead, so that a matrix is one block of memory. #}
{% macro declare(name, type, rows, quads, padding=2) %}
{% set in_strips = fragment_order and type == "f16" %}
{% set strip = rows * matrix_size // 4 + 4 %}
{% set len = quads * 4 // matrix_size * strip if in_strips else rows * (quads + padding) %}
{% set unit = 4 if scalar_elements else 1 %}
var<workgroup> {{ name }}: array<{{ type if scalar_elements else "vec4<" ~ type ~ ">" }}, {{ unit * len }}u>;
const {{ name }}_stride = {{ unit * (matrix_size // 4 if in_strips else quads + padding) }}u;

fn {{ name }}_at(row: u32, quad: u32) -> u32 {
    return row * {{ name }}_stride + {{ unit }}u * ({{ "quad / QUADS * " ~ strip ~ "u + quad % QUADS" if in_strips else "quad" }});
}

fn load_{{ name }}(row: u32, quad: u32) -> vec4<{{ type }}> {
    let at = {{ name }}_at(row, quad);
    {% if scalar_elements %}
    return vec4({% for i in range(4) %}{{ name }}[at + {{ i }}u], {% endfor %});
    {% else %}
    return {{ name }}[at];
    {% endif %}
}

fn store_{{ name }}(row: u32, quad: u32, value: vec4<{{ type }}>) {
    let at = {{ name }}_at(row, quad);
    {% if scalar_elements %}
    {% for i in range(4) %}
    {{ name }}[at + {{ i }}u] = value[{{ i }}];
    {% endfor %}
    {% else %}
    {{ name }}[at] = value;
    {% endif %}
}
{% endmacro %}

{# The pointer and the stride of the matrix that starts at that row, in that column of matrices. #}
{% macro at(name, row, column) %}&{{ name }}[{{ name }}_at({{ row }}, ({{ column }}) * QUADS)], {{ name }}_stride{% endmacro %}
