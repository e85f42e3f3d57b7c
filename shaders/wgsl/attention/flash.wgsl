{# Attention for many rows on the matrix units, over an f16 or int8 KV cache. lib/flash.wgsl explains
   the tiles.

   A team has SIZE of the queries, and of every head each PARTS-th column of matrices. So
   its queries and sums fit its registers whatever the length of a head, and a score is the sum of
   what PARTS teams make.

   Matrices have no access to their elements, so scores pass through workgroup memory, and rescaling
   the sums is expensive. So a query's reference score moves only when a new one is 2^8 times
   heavier, which f16 weights can hold, and which soon stops happening. #}
{% import "lib/matrices.wgsl" as matrices %}
{% from "lib/macros.wgsl" import team_reduce, f16_gain %}
{% include "lib/header.wgsl" %}
{% include "lib/flash.wgsl" %}
{% set size, lanes = matrix_size, threads // queries %}
{# A team's matrices along the keys, a key's elements and a value's. #}
{% set js = range(block // size) %}
{% set ds, vs = range((head_dim // size + parts - 1) // parts), range((value_dim // size + parts - 1) // parts) %}
{% set own_quads = range((block // 4 + lanes - 1) // lanes) %}
{% set caches = [["key", head_dim, "0u"], ["value", value_dim, "BLOCK"]] %}
{% set width = [head_dim, value_dim] | max %}
{{ matrices.declare_types() }}
{{ team_reduce("row_max", "max", "f32", lanes, subgroup) }}
{{ team_reduce("row_sum", "sum", "f32", lanes, subgroup) }}
{{ f16_gain() }}

const PARTS = {{ parts }}u;
const TEAMS = PARTS * QUERIES / SIZE;
// How many threads share a query's softmax.
const LANES = {{ lanes }}u;

// A block of keys and then its values. At first, the queries pass through here.
{{ matrices.declare("staged", "f16", staged_rows, width // 4) }}
// The scores of each part.
{{ matrices.declare("scores", "f32", parts * queries, block // 4) }}
{{ matrices.declare("weights", "f16", queries, block // 4) }}
// The last step at which some query asked for a rescale. It fills 16 bytes because matrix loads need
// that alignment, and NVIDIA's driver packs workgroup variables without regard to it.
var<workgroup> rescale_at: array<atomic<u32>, 4>;

// Returns the row and the column of matrices in `staged` through which a matrix of queries passes.
// A query is the sum of two f16 terms. With one, scores of 10 or more would be off by enough to show.
fn query_place(query: u32, part: u32, term: u32) -> vec2<u32> {
    let matrix = (query / SIZE * PARTS + part) * 2u + term;
    return vec2(matrix / {{ width // size }}u * SIZE + query % SIZE, matrix % {{ width // size }}u);
}

// Returns the power of two that brings a query within the range of f16.
fn query_gain(head: u32, thread: u32) -> f32 {
    var largest = vec4<f32>();
    for (var quad = thread % LANES; quad < HEAD_DIM / 4u; quad += LANES) {
        largest = max(largest, abs({{ q }}[head * (HEAD_DIM / 4u) + quad]));
    }
    return f16_gain(row_max(max(max(largest.x, largest.y), max(largest.z, largest.w)), thread));
}

// Stages PARTS columns of matrices of the queries, with zeros past the end of the head.
fn stage_queries(head: u32, gain: f32, first_quad: u32, thread: u32) {
    workgroupBarrier();
    for (var i = thread % LANES; i < PARTS * QUADS; i += LANES) {
        var whole = vec4<f32>();
        if first_quad + i < HEAD_DIM / 4u { whole = gain * {{ q }}[head * (HEAD_DIM / 4u) + first_quad + i]; }
        // It is cut by a mask, since a compiler may drop a conversion to f16 and back.
        let leading = bitcast<vec4<f32>>(bitcast<vec4<u32>>(whole) & vec4(0xffffe000u));
        {% for term in ["leading", "whole - leading"] %}
        let place_{{ loop.index0 }} = query_place(thread / LANES, i / QUADS, {{ loop.index0 }}u);
        store_staged(place_{{ loop.index0 }}.x, place_{{ loop.index0 }}.y * QUADS + i % QUADS, vec4<f16>({{ term }}));
        {% endfor %}
    }
    workgroupBarrier();
}

{% for name, len, first_row in caches %}
// These load and stage the `i`th eight elements of a block.
fn load_{{ name }}(tile: Tile, run: Run, block: u32, i: u32) -> Stored {
    return stored_{{ name }}(cached_head(tile, run, block + i / {{ len // 8 }}u), i % {{ len // 8 }}u);
}

fn stage_{{ name }}(i: u32, stored: Stored) {
    {% if (block * len // 8) % threads != 0 %}
    if i >= BLOCK * {{ len // 8 }}u { return; }
    {% endif %}
    let row = {{ first_row }} + i / {{ len // 8 }}u;
    let quad = i % {{ len // 8 }}u * 2u;
    store_staged(row, quad, {{ "bitcast<vec4<f16>>(stored.xy)" if kv_type == "f16" else "vec4<f16>(first_quad(stored))" }});
    store_staged(row, quad + 1u, {{ "bitcast<vec4<f16>>(stored.zw)" if kv_type == "f16" else "vec4<f16>(second_quad(stored))" }});
}
{% endfor %}

{% macro load(cache, first) %}
    {% for i in range(0, block * cache[1] // 8, threads) %}
    {{ cache[0] }}_{{ i }} = load_{{ cache[0] }}(tile, run, {{ first }}, thread + {{ i }}u);
    {% endfor %}
{% endmacro %}

{# Stages the keys or values of the block at `first`. With `prefetch` they wait in registers
   already, and those of the next block take their place. #}
{% macro stage(cache, first) %}
    {% if subgroup == 8 and kv_type == "int8" and block * cache[1] // 8 > 4 * threads %}
    // Intel's threads have no registers to widen so many at once.
    for (var i = thread; i < {{ block * cache[1] // 8 }}u; i += THREADS) {
        stage_{{ cache[0] }}(i, load_{{ cache[0] }}(tile, run, {{ first }}, i));
    }
    {% else %}
{{ load(cache, first) if not prefetch }}
    {% for i in range(0, block * cache[1] // 8, threads) %}
    stage_{{ cache[0] }}(thread + {{ i }}u, {{ cache[0] }}_{{ i }});
    {% endfor %}
{{ load(cache, first ~ " + SPLITS * BLOCK") if prefetch }}
    {% endif %}
{% endmacro %}

{# The team's `d`th column of matrices. Past the end of the head, any other serves. #}
{% macro column(d, len) %}{{ d * parts ~ "u + part" if (d + 1) * parts * size <= len else "min(" ~ d * parts ~ "u + part, " ~ (len // size - 1) ~ "u)" }}{% endmacro %}
{% macro own_scores(j) %}{{ matrices.at("scores", "part * QUERIES + team_query", j ~ "u") }}{% endmacro %}

{# Passes the sums through `scores`, a few columns of matrices at a time. `caller` visits each quad of
   the thread's query, which is at `row` and `quad`. With `reload`, what it changes goes back. #}
{% macro visit_sums(reload) %}
    {% for columns in vs | batch(block // size) %}
    {% for d in columns %}
    coopStoreT(sums_{{ d }}, {{ own_scores(loop.index0) }});
    {% endfor %}
    workgroupBarrier();
    for (var i = lane; i < {{ columns | length }}u * PARTS * QUADS; i += LANES) {
        let row = i / QUADS % PARTS * QUERIES + own;
        let quad = i / (PARTS * QUADS) * QUADS + i % QUADS;
{{ caller(columns[0] ~ "u * PARTS * QUADS + i") }}
    }
    workgroupBarrier();
    {% if reload %}
    {% for d in columns %}
    sums_{{ d }} = coopLoadT<Sums>({{ own_scores(loop.index0) }});
    {% endfor %}
    workgroupBarrier();
    {% endif %}
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    if workgroup_index(id) >= tile_count() * KV_HEADS * SPLITS { return; }
    let tile = tile_at(workgroup_index(id));
    let own = thread / LANES;
    let lane = thread % LANES;
    // Where subgroups are smaller than planned for, the extra ones repeat the work of others.
    let part = subgroup % PARTS;
    let team_query = subgroup % TEAMS / PARTS * SIZE;
    if !stage_places(tile, thread) { return; }
    if thread == 0u { atomicStore(&rescale_at[0], 0u); }
    let gain = query_gain(head_of(tile, own), thread);
    {% for d in ds %}
    stage_queries(head_of(tile, own), gain, {{ d }}u * PARTS * QUADS, thread);
    {% for term in range(2) %}
    {% set place = "query_place(team_query, part, " ~ term ~ "u)" %}
    let q_{{ d }}_{{ term }} = coopLoadT<Left>({{ matrices.at("staged", place ~ ".x", place ~ ".y") }});
    {% endfor %}
    {% endfor %}
    workgroupBarrier();
    {% for d in vs %}
    var sums_{{ d }} = Sums();
    {% endfor %}
    {% for name, len, first_row in caches %}
    {% for i in range(0, block * len // 8, threads) %}
    var {{ name }}_{{ i }}: Stored;
    {% endfor %}
    {% endfor %}
    let factor = 1.0 / gain;
    var reference = LOWEST;
    var total = 0.0;
    var step = 0u;

    for (var next_row = 0u; next_row < TILE_ROWS;) {
        let run = run_from(next_row);
        next_row = run.next_row;
        let start = run.start + tile.split * BLOCK;
        if start >= run.end { continue; }
        let visible = visible_keys(tile, run, own);
{{ load(caches[0], "start") ~ load(caches[1], "start") if prefetch }}
{{ stage(caches[0], "start") }}
        workgroupBarrier();
        for (var block = start; block < run.end; block += SPLITS * BLOCK) {
            step++;
            {% for j in js %}
            var dots_{{ j }} = Sums();
            {% endfor %}
            {% for d in ds %}
            {% for j in js %}
            let k_{{ d }}_{{ j }} = coopLoad<Right>({{ matrices.at("staged", j * size ~ "u", column(d, head_dim)) }});
            {% endfor %}
            {% for term in range(2) %}
            {% for j in js %}
            dots_{{ j }} = coopMultiplyAdd(q_{{ d }}_{{ term }}, k_{{ d }}_{{ j }}, dots_{{ j }});
            {% endfor %}
            {% endfor %}
            {% endfor %}
            {% for j in js %}
            coopStoreT(dots_{{ j }}, {{ own_scores(j) }});
            {% endfor %}
            workgroupBarrier();

            var top = vec4(LOWEST);
            {% for i in own_quads %}
            let quad_{{ i }} = (lane + {{ i * lanes }}u) % (BLOCK / 4u);
            let seen_{{ i }} = block + 4u * quad_{{ i }} + vec4(0u, 1u, 2u, 3u) - visible.x < vec4(visible.y);
            let whole_{{ i }} = {% for part in range(parts) %}{{ " + " if part > 0 }}load_scores({{ part }}u * QUERIES + own, quad_{{ i }}){% endfor %};
            let scores_{{ i }} = select(vec4(LOWEST), scores_of(factor * whole_{{ i }}), seen_{{ i }});
            top = max(top, scores_{{ i }});
            {% endfor %}
{{ stage(caches[1], "block") }}
{{ stage(caches[0], "block + SPLITS * BLOCK") }}
            let highest = row_max(max(max(top.x, top.y), max(top.z, top.w)), thread);
            var decay = 1.0;
            if highest > reference + 8.0 {
                if reference > LOWEST { atomicStore(&rescale_at[0], step); }
                decay = exp2(reference - highest);
                reference = highest;
            }
            // A query that has seen no key yet must give masked scores no weight.
            let shift = max(reference, 0.5 * LOWEST);
            var added = vec4<f32>();
            {{ "if lane < BLOCK / 4u " if lanes > block // 4 }}{
                {% for i in own_quads %}
                let weights_{{ i }} = exp2(scores_{{ i }} - shift);
                store_weights(own, quad_{{ i }}, vec4<f16>(weights_{{ i }}));
                added += weights_{{ i }};
                {% endfor %}
            }
            total = fma(total, decay, (added.x + added.y) + (added.z + added.w));
            workgroupBarrier();

            if atomicLoad(&rescale_at[0]) == step {
                {% call(value_quad) visit_sums(true) %}
                store_scores(row, quad, decay * load_scores(row, quad));
                {% endcall %}
            }
            {% for j in js %}
            let p_{{ j }} = coopLoadT<Left>({{ matrices.at("weights", "team_query", j ~ "u") }});
            {% for d in vs %}
            let v_{{ d }}_{{ j }} = coopLoadT<Right>({{ matrices.at("staged", "BLOCK + " ~ j * size ~ "u", column(d, value_dim)) }});
            sums_{{ d }} = coopMultiplyAdd(p_{{ j }}, v_{{ d }}_{{ j }}, sums_{{ d }});
            {% endfor %}
            {% endfor %}
        }
    }

    let result_factor = finish_softmax(tile, own, lane == 0u, reference, row_sum(total, thread));
    {% call(value_quad) visit_sums(false) %}
    store_result(tile, own, {{ value_quad }}, result_factor, load_scores(row, quad));
    {% endcall %}
}
