{# Attention for many rows on the matrix units, over an f16 or int8 cache. A workgroup has one head of
   TILE_ROWS rows, and meets the keys BLOCK at a time.

   Matrices have no access to their elements, so scores pass through workgroup memory, and
   rescaling the sums is dear. So a row's reference score moves only when a new one is 2^8 times
   heavier, which f16 weights bear, and which soon stops happening. #}
{% from "lib/macros.wgsl" import team_reduce, f16_gain %}
{% include "lib/head.wgsl" %}
{% include "lib/keys.wgsl" %}
{% set size, tile_rows = matrices, teams * matrices %}
{% set lanes = threads // tile_rows %}
{% set own_quads, depths, key_fragments = range(block // 4 // lanes), range(len // size), range(block // size) %}
{% set turns = range((block * len // 8 + threads - 1) // threads) %}
{{ team_reduce("row_max", "max", "f32", lanes, subgroup) }}
{{ team_reduce("row_sum", "sum", "f32", lanes, subgroup) }}
{{ f16_gain() }}

alias Left = coop_mat{{ size }}x{{ size }}<f16, A>;
alias Right = coop_mat{{ size }}x{{ size }}<f16, B>;
alias Sums = coop_mat{{ size }}x{{ size }}<f32, C>;

const SIZE = {{ size }}u;
const QUADS = SIZE / 4u;
const TILE_ROWS = {{ tile_rows }}u;
const BLOCK = {{ block }}u;
// How many threads share a row's softmax.
const LANES = {{ lanes }}u;
// Row lengths in quads, padded to spare the memory's banks.
const PITCH = LEN / 4u + 2u;
const SCORE_PITCH = BLOCK / 4u + 1u;
const WEIGHT_PITCH = BLOCK / 4u + 2u;

// The queries at first, then a block of keys followed by its values.
var<workgroup> staged: array<vec4<f16>, max(2u * BLOCK, TILE_ROWS) * PITCH>;
// What f16 leaves out of the queries, one column of matrices after another. Without it, scores
// of 10 or more would be off by enough to show in the weights.
var<workgroup> remainders: array<vec4<f16>, TILE_ROWS * LEN / 4u>;
var<workgroup> scores: array<vec4<f32>, TILE_ROWS * SCORE_PITCH>;
var<workgroup> weights: array<vec4<f16>, TILE_ROWS * WEIGHT_PITCH>;
// Each row's sequence and end.
var<workgroup> places: array<vec2<u32>, TILE_ROWS>;
// The last step at which some row asked for a rescale. It fills 16 bytes because matrix loads need
// that alignment, and NVIDIA's driver packs workgroup variables without regard to it.
var<workgroup> rescale_at: array<atomic<u32>, 4>;

// Slots outside the range may hold NaN, and 0 * NaN is NaN: read a visible key instead.
fn cache_index(sequence: u32, range: vec2<u32>, block: u32, kv_head: u32, i: u32) -> u32 {
    let key = clamp(block + i / (LEN / 8u), range.x, range.y - 1u);
    return (slot_of(sequence, key) * KV_HEADS + kv_head) * (LEN / 8u) + i % (LEN / 8u);
}

{% include "lib/staging.wgsl" %}

// Stages a row's query, and gives the factor that turns its dot products into scores.
fn stage_query(head: u32, thread: u32) -> f32 {
    var largest = vec4<f32>();
    for (var quad = thread % LANES; quad < LEN / 4u; quad += LANES) {
        largest = max(largest, abs({{ q }}[head * (LEN / 4u) + quad]));
    }
    let gain = f16_gain(row_max(max(max(largest.x, largest.y), max(largest.z, largest.w)), thread));
    for (var quad = thread % LANES; quad < LEN / 4u; quad += LANES) {
        let whole = gain * {{ q }}[head * (LEN / 4u) + quad];
        // Cut by a mask, since a compiler may drop a conversion to f16 and back.
        let leading = bitcast<vec4<f32>>(bitcast<vec4<u32>>(whole) & vec4(0xffffe000u));
        staged[thread / LANES * PITCH + quad] = vec4<f16>(leading);
        let row = quad / QUADS * TILE_ROWS + thread / LANES;
        remainders[row * QUADS + quad % QUADS] = vec4<f16>(whole - leading);
    }
    return {{ scale }} * LOG2_E / gain;
}

{% macro load_block(block) %}
    {% for turn in turns %}
    {
        let at = cache_index(run.x, range, {{ block }}, head / (HEADS / KV_HEADS), thread + {{ turn * threads }}u);
        key_{{ turn }} = {{ "stored_key(at)" if int8 else k ~ "[at]" }};
        value_{{ turn }} = {{ "stored_value(at)" if int8 else v ~ "[at]" }};
    }
    {% endfor %}
{% endmacro %}
{# Passes the sums through `scores`, BLOCK columns at a time, with `caller` run on each quad. #}
{% macro for_each_sum(reload) %}
    {% for fragments in depths | batch(block // size) %}
    {% for d in fragments %}
    coopStoreT(sums_{{ d }}, &scores[team_row * SCORE_PITCH + {{ loop.index0 * size // 4 }}u], SCORE_PITCH);
    {% endfor %}
    workgroupBarrier();
    for (var quad = thread % LANES; quad < {{ fragments | length * size // 4 }}u; quad += LANES) {
        {{ caller(fragments[0] * size // 4) }}
    }
    workgroupBarrier();
    {% if reload %}
    {% for d in fragments %}
    sums_{{ d }} = coopLoadT<Sums>(&scores[team_row * SCORE_PITCH + {{ loop.index0 * size // 4 }}u], SCORE_PITCH);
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
    let tiles = ({{ rows }} + TILE_ROWS - 1u) / TILE_ROWS;
    if unfold(id) >= tiles * HEADS { return; }
    let head = unfold(id) % HEADS;
    let own = thread / LANES;
    // Late rows see the most keys, so they go first.
    let row = (tiles - 1u - unfold(id) / HEADS) * TILE_ROWS + own;
    let real_row = min(row, {{ rows }} - 1u);
    // Where subgroups are smaller than planned for, the extra ones repeat the work of others.
    let team_row = subgroup % {{ teams }}u * SIZE;
    let end = select(0u, end_of(real_row), row == real_row);
    if thread % LANES == 0u { places[own] = vec2(sequence_of(real_row), end); }
    if thread == 0u { atomicStore(&rescale_at[0], 0u); }
    let factor = stage_query(real_row * HEADS + head, thread);
    workgroupBarrier();
    {% for d in depths %}
    let q_{{ d }} = coopLoadT<Left>(&staged[team_row * PITCH + {{ d * size // 4 }}u], PITCH);
    var sums_{{ d }} = Sums();
    {% endfor %}
    {% for turn in turns %}
    var key_{{ turn }}: {{ "vec3" if int8 else "vec4" }}<u32>;
    var value_{{ turn }}: {{ "vec3" if int8 else "vec4" }}<u32>;
    {% endfor %}
    var reference = LOWEST;
    var total = 0.0;
    var step = 0u;

    // A run is rows of one sequence at consecutive positions. Most tiles are a single run.
    for (var next = 0u; next < TILE_ROWS;) {
        let first = next;
        let run = places[first];
        next++;
        if run.y == 0u { continue; }
        while next < TILE_ROWS && all(places[min(next, TILE_ROWS - 1u)] == run + vec2(0u, next - first)) {
            next++;
        }
        let range = vec2(start_of(run.y), run.y + next - first - 1u);
        let visible = select(vec2(0u), vec2(start_of(end), end - start_of(end)), own >= first && own < next);
{{ load_block("range.x / BLOCK * BLOCK") if prefetch }}
        for (var block = range.x / BLOCK * BLOCK; block < range.y; block += BLOCK) {
            step++;
{{ load_block("block") if not prefetch }}
            workgroupBarrier();
            {% for turn in turns %}
            keep(0u, thread + {{ turn * threads }}u, key_{{ turn }});
            keep(BLOCK, thread + {{ turn * threads }}u, value_{{ turn }});
            {% endfor %}
            workgroupBarrier();
{{ load_block("block + BLOCK") if prefetch }}
            {% for j in key_fragments %}
            var dots_{{ j }} = Sums();
            {% endfor %}
            {% for d in depths %}
            let remainder_{{ d }} = coopLoadT<Left>(&remainders[({{ d }}u * TILE_ROWS + team_row) * QUADS], QUADS);
            {% for j in key_fragments %}
            let k_{{ d }}_{{ j }} = coopLoad<Right>(&staged[{{ j * size }}u * PITCH + {{ d * size // 4 }}u], PITCH);
            dots_{{ j }} = coopMultiplyAdd(q_{{ d }}, k_{{ d }}_{{ j }}, dots_{{ j }});
            {% endfor %}
            {% for j in key_fragments %}
            dots_{{ j }} = coopMultiplyAdd(remainder_{{ d }}, k_{{ d }}_{{ j }}, dots_{{ j }});
            {% endfor %}
            {% endfor %}
            {% for j in key_fragments %}
            coopStoreT(dots_{{ j }}, &scores[team_row * SCORE_PITCH + {{ j * size // 4 }}u], SCORE_PITCH);
            {% endfor %}
            workgroupBarrier();

            let first_quad = thread % LANES * {{ own_quads | length }}u;
            var top = vec4(LOWEST);
            {% for i in own_quads %}
            let seen_{{ i }} = block + 4u * (first_quad + {{ i }}u) + vec4(0u, 1u, 2u, 3u) - visible.x < vec4(visible.y);
            let scores_{{ i }} = select(vec4(LOWEST), factor * scores[own * SCORE_PITCH + first_quad + {{ i }}u], seen_{{ i }});
            top = max(top, scores_{{ i }});
            {% endfor %}
            let highest = row_max(max(max(top.x, top.y), max(top.z, top.w)), thread);
            var decay = 1.0;
            if highest > reference + 8.0 {
                if reference > LOWEST { atomicStore(&rescale_at[0], step); }
                decay = exp2(reference - highest);
                reference = highest;
            }
            // A row that has seen no key yet must give masked scores no weight.
            let shift = max(reference, 0.5 * LOWEST);
            var added = vec4<f32>();
            {% for i in own_quads %}
            let weights_{{ i }} = exp2(scores_{{ i }} - shift);
            weights[own * WEIGHT_PITCH + first_quad + {{ i }}u] = vec4<f16>(weights_{{ i }});
            added += weights_{{ i }};
            {% endfor %}
            total = fma(total, decay, (added.x + added.y) + (added.z + added.w));
            workgroupBarrier();

            if atomicLoad(&rescale_at[0]) == step {
                {% call(first_quad) for_each_sum(true) %}scores[own * SCORE_PITCH + quad] *= decay;{% endcall %}
            }
            {% for j in key_fragments %}
            let p_{{ j }} = coopLoadT<Left>(&weights[team_row * WEIGHT_PITCH + {{ j * size // 4 }}u], WEIGHT_PITCH);
            {% for d in depths %}
            sums_{{ d }} = coopMultiplyAdd(p_{{ j }}, coopLoadT<Right>(&staged[(BLOCK + {{ j * size }}u) * PITCH + {{ d * size // 4 }}u], PITCH), sums_{{ d }});
            {% endfor %}
            {% endfor %}
        }
    }

    let gain = normalizer(head, reference, row_sum(total, thread));
    {% call(first_quad) for_each_sum(false) %}
    if row == real_row {
        let sum = select(gain * scores[own * SCORE_PITCH + quad], vec4<f32>(), end == 0u);
        {{ output }}[(row * HEADS + head) * (LEN / 4u) + {{ first_quad }}u + quad] = sum;
    }
    {% endcall %}
}
