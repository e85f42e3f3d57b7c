{# Matrix products for many rows on the matrix units: f16 operands, f32 sums.

   A tile is TILE_ROWS inputs by two sides of SIDE weight rows. The sides are the two matrices of
   a gated projection, or else neighbouring columns. Each step stages one group of depth in
   workgroup memory, and the next step's loads are issued before this step's multiplies. #}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}
{% set size = matrix_size %}
{% set side = teams_n * fragments_n * size %}
{% set input_iterations = range((tile_rows * 4 + threads - 1) // threads) %}
{% set weight_iterations = range((2 * side + threads - 1) // threads) %}

alias Inputs = coop_mat{{ size }}x{{ size }}<f16, A>;
alias Weights = coop_mat{{ size }}x{{ size }}<f16, B>;
alias Sums = coop_mat{{ size }}x{{ size }}<f32, C>;

const SIZE = {{ size }}u;
const GROUPS = {{ groups }}u;
const SIDE = {{ side }}u;
const TEAMS = {{ teams_m * teams_n }}u;
// A staged row has 8 quads, and 2 more to avoid bank conflicts.
const PITCH = 10u;
const STAGE = (TILE_ROWS + 2u * SIDE) * PITCH;

var<workgroup> staged: array<vec4<f16>, {{ stages }}u * STAGE>;
// Matrices have no access to their elements, so results leave through here.
var<workgroup> results: array<f32, TEAMS * 2u * SIZE * SIZE>;

// Returns where the first group of a tile's `i`th quarter row is. The others follow, 32 apart.
fn input_start(tile: u32, i: u32) -> u32 {
    let row = input_row(output_row(tile, i / 4u));
    return (row / 8u * GROUPS * 8u + row % 8u) * 4u + i % 4u;
}

fn stage_inputs(stage: u32, i: u32, words: vec4<u32>) {
    {% if (tile_rows * 4) % threads != 0 %}
    if i >= TILE_ROWS * 4u { return; }
    {% endif %}
    let at = stage + i / 4u * PITCH + i % 4u * 2u;
    staged[at] = vec4<f16>(vec4(unpack2x16float(words.x), unpack2x16float(words.y)));
    staged[at + 1u] = vec4<f16>(vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
}

fn stage_weights(stage: u32, i: u32, weights: Floats) {
    {% for quad in range(8) %}
    staged[stage + (TILE_ROWS + i) * PITCH + {{ quad }}u] = vec4<f16>(weights.quads[{{ quad }}]);
    {% endfor %}
}

// Returns the row and column, from the first team's fragment, of element `i` of all teams' fragments.
fn place(i: u32) -> vec2<u32> {
    let team = i / (SIZE * SIZE);
    let corner = vec2(team / {{ teams_n }}u * {{ fragments_m }}u, team % {{ teams_n }}u * {{ fragments_n }}u);
    return SIZE * corner + vec2(i / SIZE, i) % SIZE;
}

fn result_pair(i: u32) -> vec2<f32> {
    let at = i + i / (SIZE * SIZE) * SIZE * SIZE;
    return vec2(results[at], results[at + SIZE * SIZE]);
}

{% for segment in segments %}
{% set s, gated, format = loop.index0, segment.weights | length == 2, segment.weights[0].format.name %}
{% set columns = side if gated else 2 * side %}
{% macro has_weights(iteration) %}{{ "" if (2 * side) % threads == 0 else "if thread + " ~ iteration * threads ~ "u < 2u * SIDE " }}{% endmacro %}
{% macro load(group) %}
    {% for iteration in input_iterations %}
    inputs_{{ iteration }} = {{ prepared }}[start_{{ iteration }} + 32u * {{ group }}];
    {% endfor %}
    {% for iteration in weight_iterations %}
    {{ has_weights(iteration) }}{ packed_{{ iteration }} = load_weights_{{ s }}(block, thread + {{ iteration * threads }}u, {{ group }}); }
    {% endfor %}
{% endmacro %}
{% macro store_stage(stage, group) %}
    {% for iteration in input_iterations %}
    stage_inputs({{ stage }}, thread + {{ iteration * threads }}u, inputs_{{ iteration }});
    {% endfor %}
    {% for iteration in weight_iterations %}
    {{ has_weights(iteration) }}{ stage_weights({{ stage }}, thread + {{ iteration * threads }}u, floats_{{ format }}(packed_{{ iteration }}, {{ group }})); }
    {% endfor %}
{% endmacro %}

fn load_weights_{{ s }}(block: u32, i: u32, group: u32) -> Packed_{{ format }} {
    let column = min(block * {{ columns }}u + i % {{ columns }}u, {{ segment.columns - 1 }}u);
    {% if gated %}
    if i >= SIDE { return weights_{{ s }}_1(column, group); }
    {% endif %}
    return weights_{{ s }}_0(column, group);
}

fn project_{{ s }}(tile: u32, block: u32, thread: u32, subgroup: u32) {
    // Where subgroups are smaller than planned for, the extra ones repeat the work of others.
    let team = subgroup % TEAMS;
    let own_inputs = team / {{ teams_n }}u * {{ fragments_m * size }}u * PITCH;
    let own_weights = (TILE_ROWS + team % {{ teams_n }}u * {{ fragments_n * size }}u) * PITCH;
    let has_rows = output_row(tile, team / {{ teams_n }}u * {{ fragments_m * size }}u) < {{ rows }};
    {% for m in range(fragments_m) %}
    {% for n in range(2 * fragments_n) %}
    var sums_{{ m }}_{{ n }} = Sums();
    {% endfor %}
    {% endfor %}
    {% for iteration in input_iterations %}
    let start_{{ iteration }} = input_start(tile, thread + {{ iteration * threads }}u);
    var inputs_{{ iteration }}: vec4<u32>;
    {% endfor %}
    {% for iteration in weight_iterations %}
    var packed_{{ iteration }}: Packed_{{ format }};
    {% endfor %}

{{ load("0u") }}
    {% if codebook_words and segment.weights[0].format.codebook %}
    stage_codebook_{{ format }}(thread);
    workgroupBarrier();
    {% endif %}
{{ store_stage("0u", "0u") }}
    workgroupBarrier();
    for (var group = 0u; group < GROUPS; group++) {
        let next = min(group + 1u, GROUPS - 1u);
{{ load("next") }}
        let stage = group % {{ stages }}u * STAGE;
        {% for k in range(0, 8, size // 4) %}
        {{ "if has_rows " if experts }}{
            {% for m in range(fragments_m) %}
            let x_{{ m }} = coopLoadT<Inputs>(&staged[stage + own_inputs + {{ m * size }}u * PITCH + {{ k }}u], PITCH);
            {% endfor %}
            {% for n in range(2 * fragments_n) %}
            let w_{{ n }} = coopLoad<Weights>(&staged[stage + own_weights + {{ n % 2 * side + n // 2 * size }}u * PITCH + {{ k }}u], PITCH);
            {% for m in range(fragments_m) %}
            sums_{{ m }}_{{ n }} = coopMultiplyAdd(x_{{ m }}, w_{{ n }}, sums_{{ m }}_{{ n }});
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
        {% if stages == 1 %}
        workgroupBarrier();
        {% endif %}
{{ store_stage("(group + 1u) % " ~ stages ~ "u * STAGE", "next") }}
        workgroupBarrier();
    }

    {% for m in range(fragments_m) %}
    {% for n in range(fragments_n) %}
    coopStoreT(sums_{{ m }}_{{ 2 * n }}, &results[2u * team * SIZE * SIZE], SIZE);
    coopStoreT(sums_{{ m }}_{{ 2 * n + 1 }}, &results[(2u * team + 1u) * SIZE * SIZE], SIZE);
    write_{{ s }}(tile, {{ m * size }}u, block * {{ columns }}u + {{ n * size }}u, thread);
    {% endfor %}
    {% endfor %}
}

// Finishes one pair of fragments from each team.
fn write_{{ s }}(tile: u32, first_row: u32, first_column: u32, thread: u32) {
    workgroupBarrier();
    {% set iterations = range(teams_m * teams_n * size * size // threads) %}
    {% for iteration in iterations %}
    let place_{{ iteration }} = place({{ iteration }}u * THREADS + thread);
    let at_{{ iteration }} = vec2(output_row(tile, first_row + place_{{ iteration }}.x), first_column + place_{{ iteration }}.y);
    let products_{{ iteration }} = {{ factors }}[input_row(at_{{ iteration }}.x)] * result_pair({{ iteration }}u * THREADS + thread);
    let first_{{ iteration }} = value_{{ s }}(at_{{ iteration }}.x, at_{{ iteration }}.y, products_{{ iteration }}.x, products_{{ iteration }}.y);
    {% if not gated %}
    let second_{{ iteration }} = value_{{ s }}(at_{{ iteration }}.x, at_{{ iteration }}.y + SIDE, products_{{ iteration }}.y, 0.0);
    {% endif %}
    {% endfor %}
    {% for iteration in iterations %}
    store_{{ s }}(at_{{ iteration }}.x, at_{{ iteration }}.y, first_{{ iteration }});
    {% if not gated %}
    store_{{ s }}(at_{{ iteration }}.x, at_{{ iteration }}.y + SIDE, second_{{ iteration }});
    {% endif %}
    {% endfor %}
    workgroupBarrier();
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
