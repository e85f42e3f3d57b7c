{# Products of plain f32 matrices. In a convolution, a row of `a` is gathered from the taps of a window.

   A thread keeps the sums of a few rows and a few quads of columns. Each step multiplies one stage
   of workgroup memory, while the next step's operands are on their way to the registers. #}
{% from "lib/window.wgsl" import declare %}
{% include "lib/header.wgsl" %}
{% include "lib/math.wgsl" %}
{% set down, step_quads = threads // threads_across, step // 4 %}
{% set tile_rows, tile_quads = down * thread_rows, threads_across * thread_quads %}
{% set ms, ns = range(thread_rows), range(thread_quads) %}
{% set a_loads, b_loads = range(tile_rows * step_quads // threads), range(step * tile_quads // threads) %}
{% set steps = (depth + step - 1) // step %}
{{ declare(window) if window }}

const DEPTH = {{ depth }}u;
const COLUMNS = {{ columns }}u;
const STEP = {{ step }}u;
const STEP_QUADS = STEP / 4u;
const STEPS = {{ steps }}u;
const SPLIT_STEPS = {{ (steps + splits - 1) // splits }}u;
const ACROSS = {{ threads_across }}u;
const TILE_ROWS = {{ tile_rows }}u;
const TILE_QUADS = {{ tile_quads }}u;
const COLUMN_TILES = {{ (columns + 4 * tile_quads - 1) // (4 * tile_quads) }}u;
// A stage has the rows of `a`, then those of `b`.
const B_START = TILE_ROWS * STEP_QUADS;
const STAGE = B_START + STEP * TILE_QUADS;

var<workgroup> staged: array<vec4<f32>, 2u * STAGE>;

{% set a_type, a_unit = ("vec4<f32>", 4) if a_in_quads else ("f32", 1) %}
// Returns what a row of `a` has at depth `k`, which is 0 past the end and in padding.
fn read_a(row: u32, k: u32) -> {{ a_type }} {
    var x = {{ a_type }}();
    {% if window %}
    let pixel = tap_pixel(row, k / {{ window.channels }}u);
    if DEPTH > k && pixel != OUTSIDE { x = {{ a }}[pixel * {{ window.channels // a_unit }}u + k % {{ window.channels }}u / {{ a_unit }}u]; }
    {% else %}
    if DEPTH > k { x = {{ a }}[row * {{ depth // a_unit }}u + k / {{ a_unit }}u]; }
    {% endif %}
    return x;
}

fn quad_of_a(row: u32, k: u32) -> vec4<f32> {
    return {{ "read_a(row, k)" if a_in_quads else "vec4(read_a(row, k), read_a(row, k + 1u), read_a(row, k + 2u), read_a(row, k + 3u))" }};
}

// The last columns stand in for any past the end.
fn quad_of_b(batch: u32, k: u32, quad: u32) -> vec4<f32> {
    var x = vec4<f32>();
    if DEPTH > k {
        {% if b_in_quads %}
        x = {{ b }}[(batch * DEPTH + k) * (COLUMNS / 4u) + min(quad, COLUMNS / 4u - 1u)];
        {% else %}
        let at = (batch * DEPTH + k) * COLUMNS + min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(COLUMNS - 1u));
        x = vec4({{ b }}[at.x], {{ b }}[at.y], {{ b }}[at.z], {{ b }}[at.w]);
        {% endif %}
    }
    return x;
}

fn element(row: u32, column: u32, product_0: f32) -> f32 {
    var rest = row;
    {% for len in inner_axes | reverse %}
    let i{{ loop.revindex }} = rest % {{ len }}u;
    rest /= {{ len }}u;
    {% endfor %}
    let i0 = rest;
    let i{{ inner_axes | length + 1 }} = min(column, COLUMNS - 1u);
    return {{ value }};
}

fn finished(row: u32, quad: u32, sums: vec4<f32>) -> vec4<f32> {
    return vec4({% for c in range(4) %}element(row, 4u * quad + {{ c }}u, sums[{{ c }}]), {% endfor %});
}

fn store(row: u32, quad: u32, values: vec4<f32>) {
    {% if b_in_quads %}
    if COLUMNS > 4u * quad { {{ output }}[row * (COLUMNS / 4u) + quad] = values; }
    {% else %}
    {% for c in range(4) %}
    if COLUMNS > 4u * quad + {{ c }}u { {{ output }}[row * COLUMNS + 4u * quad + {{ c }}u] = values[{{ c }}]; }
    {% endfor %}
    {% endif %}
}

{% macro load(at) %}
    {% for i in a_loads %}
    next_a_{{ i }} = quad_of_a(row_{{ i }}, ({{ at }}) * STEP + thread % STEP_QUADS * 4u);
    {% endfor %}
    {% for i in b_loads %}
    next_b_{{ i }} = quad_of_b(batch, ({{ at }}) * STEP + thread / TILE_QUADS + {{ i * threads // tile_quads }}u, first_quad + thread % TILE_QUADS);
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row_tiles = ({{ rows }} + TILE_ROWS - 1u) / TILE_ROWS;
    let first_quad = workgroup_index(id) % COLUMN_TILES * TILE_QUADS;
    let first_row = workgroup_index(id) / COLUMN_TILES % row_tiles * TILE_ROWS;
    // The matrices of the output: each batch of the first split, then of the next.
    let matrix = workgroup_index(id) / COLUMN_TILES / row_tiles;
    if matrix >= {{ batches * splits }}u { return; }
    let batch = matrix % {{ batches }}u;
    let first_step = matrix / {{ batches }}u * SPLIT_STEPS;
    let end = min(first_step + SPLIT_STEPS, STEPS);

    {% for i in a_loads %}
    let row_{{ i }} = batch * {{ rows }} + min(first_row + thread / STEP_QUADS + {{ i * threads // step_quads }}u, {{ rows }} - 1u);
    var next_a_{{ i }}: vec4<f32>;
    {% endfor %}
    {% for i in b_loads %}
    var next_b_{{ i }}: vec4<f32>;
    {% endfor %}
    {% for m in ms %}
    {% for n in ns %}
    var sums_{{ m }}_{{ n }} = vec4<f32>();
    {% endfor %}
    {% endfor %}
{{ load("first_step") }}
    for (var at = first_step; at < end; at++) {
        let stage = at % 2u * STAGE;
        {% for i in a_loads %}
        staged[stage + thread + {{ i * threads }}u] = next_a_{{ i }}.xyzw;
        {% endfor %}
        {% for i in b_loads %}
        staged[stage + B_START + thread + {{ i * threads }}u] = next_b_{{ i }}.xyzw;
        {% endfor %}
        workgroupBarrier();
{{ load("at + 1u") }}
        let own_a = stage + thread / ACROSS * STEP_QUADS;
        let own_b = stage + B_START + thread % ACROSS;
        {% for quad in range(step_quads) %}
        {
            {% for m in ms %}
            let a_{{ m }} = staged[own_a + {{ m * down * step_quads + quad }}u];
            {% endfor %}
            {% for k in range(4) %}
            {% for n in ns %}
            let w_{{ k }}_{{ n }} = staged[own_b + {{ (4 * quad + k) * tile_quads + n * threads_across }}u];
            {% for m in ms %}
            sums_{{ m }}_{{ n }} = fma(vec4(a_{{ m }}[{{ k }}]), w_{{ k }}_{{ n }}, sums_{{ m }}_{{ n }});
            {% endfor %}
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
    }

    // All of the epilogue's loads come before the first store, so that they are in flight together.
    let own_row = first_row + thread / ACROSS;
    let own_quad = first_quad + thread % ACROSS;
    {% for m in ms %}
    {% for n in ns %}
    sums_{{ m }}_{{ n }} = finished(batch * {{ rows }} + min(own_row + {{ m * down }}u, {{ rows }} - 1u), own_quad + {{ n * threads_across }}u, sums_{{ m }}_{{ n }});
    {% endfor %}
    {% endfor %}
    {% for m in ms %}
    if {{ rows }} > own_row + {{ m * down }}u {
        {% for n in ns %}
        store(matrix * {{ rows }} + own_row + {{ m * down }}u, own_quad + {{ n * threads_across }}u, sums_{{ m }}_{{ n }});
        {% endfor %}
    }
    {% endfor %}
}
