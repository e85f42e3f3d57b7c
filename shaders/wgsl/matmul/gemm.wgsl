{# Matrix products for many rows on the matrix units: f16 operands, f32 sums.

   A tile is TILE_ROWS inputs by two sides of SIDE weight rows. The sides are the two matrices of
   a gated projection, or else neighbouring columns. Each step multiplies one group of depth from
   workgroup memory, while the next is decoded and the one after that is loaded. #}
{% import "lib/matrices.wgsl" as matrices %}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}
{% include "lib/halves.wgsl" %}
{% set size, teams = matrix_size, teams_m * teams_n %}
{% set side = teams_n * fragments_n * size %}
{% set ms, ns = range(fragments_m), range(2 * fragments_n) %}
{% set input_iterations = range((tile_rows * 4 + threads - 1) // threads) %}
{% set weight_iterations = range((2 * side + threads - 1) // threads) %}
{% set result_iterations = range((teams * size * size // 4 + threads - 1) // threads) %}
{{ matrices.declare_types() }}
const GROUPS = {{ groups }}u;
const SIDE = {{ side }}u;
const TEAMS_M = {{ teams_m }}u;
const TEAMS_N = {{ teams_n }}u;
const TEAMS = TEAMS_M * TEAMS_N;
// The rows of one stage: the inputs, then the weights.
const STAGE = TILE_ROWS + 2u * SIDE;

{{ matrices.declare("staged", "f16", stages * (tile_rows + 2 * side), 8) }}
// Matrices have no access to their elements, so results leave through here, one from each team.
{{ matrices.declare("results", "f32", teams * size, size // 4, padding=0) }}

// Returns the tile's row of which `i` is a quarter. Neighbours are four rows apart, which puts them
// in different banks.
fn quartered_row(i: u32) -> u32 {
    return i / 32u * 8u + i / 4u % 2u * 4u + i / 8u % 4u;
}

// Returns where the first group of a tile's `i`th quarter row is. The others follow, 32 apart.
fn input_start(tile: u32, i: u32) -> u32 {
    let row = input_row(output_row(tile, quartered_row(i)));
    return (row / 8u * GROUPS * 8u + row % 8u) * 4u + i % 4u;
}

fn stage_inputs(stage: u32, i: u32, words: vec4<u32>) {
    {% if (tile_rows * 4) % threads != 0 %}
    if i >= TILE_ROWS * 4u { return; }
    {% endif %}
    store_staged(stage + quartered_row(i), i % 4u * 2u, bitcast<vec4<f16>>(words.xy));
    store_staged(stage + quartered_row(i), i % 4u * 2u + 1u, bitcast<vec4<f16>>(words.zw));
}

fn stage_weights(stage: u32, i: u32, weights: Halves) {
    {% for quad in range(8) %}
    store_staged(stage + TILE_ROWS + i, {{ quad }}u, weights[{{ quad }}]);
    {% endfor %}
}

{# The teams take the rows of matrices in turn, so that all have work in a tile that is partly full. #}
{% macro multiply(k) %}
    {
        {% for n in ns %}
        let w_{{ n }} = coopLoad<Right>({{ matrices.at("staged", "stage + own_weights + " ~ (n % 2 * side + n // 2 * size) ~ "u", k ~ "u") }});
        {% endfor %}
        {% for m in ms %}
        let x_{{ m }} = coopLoadT<Left>({{ matrices.at("staged", "stage + own_inputs + " ~ m * teams_m * size ~ "u", k ~ "u") }});
        {% endfor %}
        {% for m in ms %}
        {{ "if has_rows_" ~ m ~ " " if experts and m > 0 }}{
            {% for n in ns %}
            sums_{{ m }}_{{ n }} = coopMultiplyAdd(x_{{ m }}, w_{{ n }}, sums_{{ m }}_{{ n }});
            {% endfor %}
        }
        {% endfor %}
    }
{% endmacro %}

{% for segment in segments %}
{% set s, gated, format = loop.index0, segment.weights | length == 2, segment.weights[0].format.name %}
{% set columns = side if gated else 2 * side %}
{% macro has_weights(iteration) %}{{ "" if (2 * side) % threads == 0 else "if thread + " ~ iteration * threads ~ "u < 2u * SIDE " }}{% endmacro %}
{% macro load(group) %}
    {% for iteration in input_iterations %}
    inputs_{{ iteration }} = {{ prepared }}[start_{{ iteration }} + 32u * min({{ group }}, end - 1u)];
    {% endfor %}
    {% for iteration in weight_iterations %}
    {{ has_weights(iteration) }}{ packed_{{ iteration }} = load_weights_{{ s }}(block, thread + {{ iteration * threads }}u, min({{ group }}, end - 1u)); }
    {% endfor %}
{% endmacro %}
{# Moves a group from the registers to a stage, and starts to load the next. #}
{% macro advance(stage, group) %}
    {% for iteration in input_iterations %}
    stage_inputs({{ stage }}, thread + {{ iteration * threads }}u, inputs_{{ iteration }});
    {% endfor %}
    {% for iteration in weight_iterations %}
    {{ has_weights(iteration) }}{ stage_weights({{ stage }}, thread + {{ iteration * threads }}u, halves_{{ format }}(packed_{{ iteration }}, {{ group }})); }
    {% endfor %}
{{ load(group ~ " + 1u") }}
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
    let own_inputs = team / TEAMS_N * SIZE;
    let own_weights = TILE_ROWS + team % TEAMS_N * {{ fragments_n }}u * SIZE;
    let first = first_group();
    let end = end_group();
    {% for m in ms %}
    let has_rows_{{ m }} = output_row(tile, own_inputs + {{ m }}u * TEAMS_M * SIZE) < {{ rows }};
    {% for n in ns %}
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

{{ load("first") }}
    {% if codebook_words and segment.weights[0].format.codebook %}
    stage_codebook_{{ format }}(thread);
    workgroupBarrier();
    {% endif %}
{{ advance("first % " ~ stages ~ "u * STAGE", "first") }}
    workgroupBarrier();
    for (var group = first; group < end; group++) {
        let stage = group % {{ stages }}u * STAGE;
{{ advance("STAGE - stage", "group + 1u") if stages == 2 }}
        {% for k in range(32 // size) %}
{{ multiply(k) }}
        {% endfor %}
        {% if stages == 1 %}
        workgroupBarrier();
{{ advance("0u", "group + 1u") }}
        {% endif %}
        workgroupBarrier();
    }

    {% for m in ms %}
    {{ "if output_row(tile, " ~ m ~ "u * TEAMS_M * SIZE) < " ~ rows ~ " " if m > 0 }}{
        {% for n in ns %}
        coopStoreT(sums_{{ m }}_{{ n }}, {{ matrices.at("results", "team * SIZE", "0u") }});
        workgroupBarrier();
        {% for i in result_iterations %}
        let products_{{ i }}_{{ n }} = load_results((thread + {{ i * threads }}u) / QUADS % (TEAMS * SIZE), thread % QUADS);
        {% endfor %}
        workgroupBarrier();
        {% endfor %}
        {% for i in result_iterations %}
        write_{{ s }}(tile, block, {{ m }}u, thread + {{ i * threads }}u, array({% for n in ns %}products_{{ i }}_{{ n }}, {% endfor %}));
        {% endfor %}
    }
    {% endfor %}
}

// Finishes quad `i` of `results`, for each matrix in row `m` of a team's matrices.
fn write_{{ s }}(tile: u32, block: u32, m: u32, i: u32, products: array<vec4<f32>, {{ 2 * fragments_n }}>) {
    let team = i / (QUADS * SIZE);
    {% if (teams * size * size // 4) % threads != 0 %}
    if team >= TEAMS { return; }
    {% endif %}
    let row = output_row(tile, (m * TEAMS_M + team / TEAMS_N) * SIZE + i / QUADS % SIZE);
    let column = block * {{ columns }}u + team % TEAMS_N * {{ fragments_n }}u * SIZE + i % QUADS * 4u;
    let factor = {{ factors }}[input_row(row)];
    {% for n in ns if not gated or n % 2 == 0 %}
    let column_{{ n }} = column + {{ n % 2 * side + n // 2 * size }}u;
    let values_{{ n }} = vec4(
        {% for c in range(4) %}
        value_{{ s }}(row, column_{{ n }} + {{ c }}u, factor * products[{{ n }}][{{ c }}], {{ "factor * products[" ~ (n + 1) ~ "][" ~ c ~ "]" if gated else "0.0" }}),
        {% endfor %}
    );
    {% endfor %}
    {% for n in ns if not gated or n % 2 == 0 %}
    store_quad_{{ s }}(row, column_{{ n }}, values_{{ n }});
    {% endfor %}
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
