{# Matrix products for a few rows, where the time is that of reading the weights.

   A thread has one column and one of SLICES interleaved parts of its depth. Unless the input
   comes `rounded`, the workgroup rounds it for itself, which saves a launch, while its first
   weights are already on their way. #}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}
{% include "lib/inputs.wgsl" %}
{% include "lib/dot.wgsl" %}

const SLICES = {{ slices }}u;
const COLUMNS = THREADS / SLICES;
const STEP = SLICES * {{ unroll }}u;
// As many groups of the input as workgroup memory holds at once.
const CHUNK = {{ chunk }}u;
{% set type = "Bytes" if integer else "Floats" %}

{% if integer %}
var<workgroup> staged: array<vec4<u32>, TILE_ROWS * CHUNK * 2u>;
var<workgroup> staged_scales: array<vec2<f32>, TILE_ROWS * CHUNK * 2u>;
{% else %}
var<workgroup> staged: array<vec4<f32>, TILE_ROWS * CHUNK * 8u>;
{% endif %}
var<workgroup> partial: array<f32, TILE_ROWS * THREADS * {{ products }}u>;
{% if norm %}
var<workgroup> run_squares: array<f32, TILE_ROWS * CHUNK * 2u>;
var<workgroup> row_squares: array<f32, TILE_ROWS * 16u>;
{% endif %}

{% if rounded %}
alias LoadedRun = array<vec4<u32>, 2>;

fn load_rounded_run(row: u32, run: u32) -> LoadedRun {
    if run >= 2u * GROUPS { return LoadedRun(); }
    let at = 2u * (row * 2u * GROUPS + run);
    return LoadedRun({{ rounded }}[at], {{ rounded }}[at + 1u]);
}
{% else %}
alias LoadedRun = Run;
{% endif %}

fn stage(tile: u32, first_group: u32, thread: u32) {
    {% set iterations = (tile_rows * chunk * 2 + threads - 1) // threads %}
    {% for iteration in range(iterations) %}
    let i_{{ iteration }} = min(thread + {{ iteration }}u * THREADS, TILE_ROWS * CHUNK * 2u);
    var run_{{ iteration }}: LoadedRun;
    if i_{{ iteration }} < TILE_ROWS * CHUNK * 2u {
        let row = input_row(output_row(tile, i_{{ iteration }} / (2u * CHUNK)));
        run_{{ iteration }} = {{ "load_rounded_run" if rounded else "read_run" }}(row, 2u * first_group + i_{{ iteration }} % (2u * CHUNK));
    }
    {% endfor %}
    {% for iteration in range(iterations) %}
    stage_run(i_{{ iteration }}, run_{{ iteration }});
    {% endfor %}
    workgroupBarrier();
    {% if norm %}
    if thread < TILE_ROWS * 16u {
        var squares = 0.0;
        if first_group > 0u { squares = row_squares[thread]; }
        for (var run = 0u; run < 2u * CHUNK; run += 16u) {
            squares += run_squares[thread / 16u * 2u * CHUNK + run + thread % 16u];
        }
        row_squares[thread] = squares;
    }
    {% endif %}
}

fn stage_run(i: u32, run: LoadedRun) {
    if i >= TILE_ROWS * CHUNK * 2u { return; }
    {% if rounded %}
    staged[i] = run[0];
    staged_scales[i] = bitcast<vec2<f32>>(run[1].xy);
    {% elif integer %}
    let rounded = round_run(run);
    staged[i] = rounded.bytes;
    staged_scales[i] = rounded.scale_and_sum;
    {% else %}
    {% for quad in range(4) %}
    staged[4u * i + {{ quad }}u] = run.quads[{{ quad }}];
    {% endfor %}
    {% endif %}
    {% if norm %}
    run_squares[i] = {{ "bitcast<f32>(run[1].z)" if rounded else "run.squares" }};
    {% endif %}
}

fn staged_group(i: u32) -> {{ type }} {
    {% if integer %}
    let low = staged_scales[2u * i];
    let high = staged_scales[2u * i + 1u];
    return Bytes(staged[2u * i], staged[2u * i + 1u], vec2(low.x, high.x), vec2(low.y, high.y));
    {% else %}
    return Floats(array({% for quad in range(8) %}staged[8u * i + {{ quad }}u], {% endfor %}));
    {% endif %}
}

// Returns a column's product with a row, summed over the slices in a fixed order.
fn total(product: u32, row: u32, column: u32) -> f32 {
    let first = (product * TILE_ROWS + row) * THREADS + column / 8u * 8u * SLICES + column % 8u;
    var sum = 0.0;
    {% for slice in range(slices) %}
    sum += partial[first + {{ 8 * slice }}u];
    {% endfor %}
    {% if norm %}
    var squares = 0.0;
    {% for i in range(16) %}
    squares += row_squares[16u * row + {{ i }}u];
    {% endfor %}
    sum *= norm_factor(squares);
    {% endif %}
    return sum;
}

{% for segment in segments %}
{% set s, products = loop.index0, range(segment.weights | length) %}
{% set decode = ("decode_" if integer else "floats_") ~ segment.weights[0].format.name %}
{# Past the end of the depth the input is zeros, so any weights will do. #}
{% macro bounded(group) %}{{ group if groups % chunk == 0 else "min(" ~ group ~ ", GROUPS - 1u)" }}{% endmacro %}
fn project_{{ s }}(tile: u32, block: u32, thread: u32) {
    let column = min(block * COLUMNS + thread / (8u * SLICES) * 8u + thread % 8u, {{ segment.columns - 1 }}u);
    let own = thread / 8u % SLICES * {{ unroll }}u;
    {% for p in products %}
    {% for u in range(unroll) %}
    var next_{{ p }}_{{ u }} = weights_{{ s }}_{{ p }}(column, {{ bounded("own + " ~ u ~ "u") }});
    {% endfor %}
    {% for row in range(tile_rows) %}
    var sum_{{ p }}_{{ row }} = 0.0;
    {% endfor %}
    {% endfor %}
    {% if segment.weights[0].format.codebook %}
    stage_codebook_{{ segment.weights[0].format.name }}(thread);
    {% endif %}

    for (var chunk = 0u; chunk < GROUPS; chunk += CHUNK) {
        if chunk > 0u { workgroupBarrier(); }
        stage(tile, chunk, thread);
        for (var step = 0u; step < CHUNK; step += STEP) {
            let group = chunk + step + own;
            {% for p in products %}
            {% for u in range(unroll) %}
            let packed_{{ p }}_{{ u }} = next_{{ p }}_{{ u }};
            {% endfor %}
            {% endfor %}
            if chunk + step + STEP < GROUPS {
                {% for p in products %}
                {% for u in range(unroll) %}
                next_{{ p }}_{{ u }} = weights_{{ s }}_{{ p }}(column, {{ bounded("group + STEP + " ~ u ~ "u") }});
                {% endfor %}
                {% endfor %}
            }
            {% for u in range(unroll) %}
            {
                {% for p in products %}
                let w_{{ p }} = {{ decode }}(packed_{{ p }}_{{ u }}, group + {{ u }}u);
                {% endfor %}
                {% for row in range(tile_rows) %}
                let x_{{ row }} = staged_group({{ row }}u * CHUNK + step + own + {{ u }}u);
                {% for p in products %}
                sum_{{ p }}_{{ row }} = dot_group(w_{{ p }}, x_{{ row }}, sum_{{ p }}_{{ row }});
                {% endfor %}
                {% endfor %}
            }
            {% endfor %}
        }
    }

    {% for p in products %}
    {% for row in range(tile_rows) %}
    partial[{{ p * tile_rows + row }}u * THREADS + thread] = sum_{{ p }}_{{ row }};
    {% endfor %}
    {% endfor %}
    workgroupBarrier();
    for (var i = thread; i < TILE_ROWS * COLUMNS; i += THREADS) {
        let row = i / COLUMNS;
        let second = {{ "total(1u, row, i % COLUMNS)" if products | length == 2 else "0.0" }};
        finish_{{ s }}(output_row(tile, row), block * COLUMNS + i % COLUMNS, total(0u, row, i % COLUMNS), second);
    }
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
