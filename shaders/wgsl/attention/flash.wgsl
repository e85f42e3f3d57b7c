{# Attention for many rows on the matrix units, over an f16 or int8 KV cache. A workgroup has one head
   of TILE_ROWS rows, and each team has SIZE of those rows. lib/flash.wgsl explains the method. #}
{% import "lib/flash.wgsl" as flash %}
{% include "lib/header.wgsl" %}
{% include "lib/keys.wgsl" %}
{% set size, tile_rows = matrix_size, teams * matrix_size %}
{% set lanes = threads // tile_rows %}
{% set own_quads, depths = range(block // 4 // lanes), range(head_dim // size) %}
{{ flash.declare_constants(lanes) }}
const QUADS = SIZE / 4u;
const TILE_ROWS = {{ tile_rows }}u;

// The queries at first, then a block of keys followed by its values.
var<workgroup> staged: array<vec4<f16>, max(2u * BLOCK, TILE_ROWS) * PITCH>;
// What f16 leaves out of the queries, one column of matrices after another.
var<workgroup> remainders: array<vec4<f16>, TILE_ROWS * HEAD_DIM / 4u>;
var<workgroup> scores: array<vec4<f32>, TILE_ROWS * SCORE_PITCH>;
var<workgroup> weights: array<vec4<f16>, TILE_ROWS * WEIGHT_PITCH>;
// Each row's sequence and end.
var<workgroup> places: array<vec2<u32>, TILE_ROWS>;

{% call(remainder) flash.declare_staging() %}
        let row = quad / QUADS * TILE_ROWS + thread / LANES;
        remainders[row * QUADS + quad % QUADS] = {{ remainder }};
{% endcall %}

// Slots outside the range may hold NaN, and 0 * NaN is NaN: read a visible key instead.
fn kv_octet(sequence: u32, range: vec2<u32>, block: u32, kv_head: u32, i: u32) -> u32 {
    let key = clamp(block + i / (HEAD_DIM / 8u), range.x, range.y - 1u);
    return (slot_of(sequence, key) * KV_HEADS + kv_head) * (HEAD_DIM / 8u) + i % (HEAD_DIM / 8u);
}

{% macro load_block(block) %}
    {% for i in flash.loads %}
    {
        let at = kv_octet(run.x, range, {{ block }}, head / (HEADS / KV_HEADS), thread + {{ i * threads }}u);
{{ flash.load_octets(i, "at") }}
    }
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let tiles = ({{ rows }} + TILE_ROWS - 1u) / TILE_ROWS;
    if workgroup_index(id) >= tiles * HEADS { return; }
    let head = workgroup_index(id) % HEADS;
    let own = thread / LANES;
    // Late rows see the most keys, so they go first.
    let row = (tiles - 1u - workgroup_index(id) / HEADS) * TILE_ROWS + own;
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
{{ flash.declare_registers() }}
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
{{ flash.stage_block() }}
{{ load_block("block + BLOCK") if prefetch }}
            {% call(d) flash.multiply_keys(depths, "team_row") %}
            let remainder_{{ d }} = coopLoadT<Left>(&remainders[({{ d }}u * TILE_ROWS + team_row) * QUADS], QUADS);
            {% endcall %}

            let first_quad = thread % LANES * {{ own_quads | length }}u;
            var top = vec4(LOWEST);
            {% for i in own_quads %}
            let seen_{{ i }} = block + 4u * (first_quad + {{ i }}u) + vec4(0u, 1u, 2u, 3u) - visible.x < vec4(visible.y);
            let scores_{{ i }} = select(vec4(LOWEST), factor * scores[own * SCORE_PITCH + first_quad + {{ i }}u], seen_{{ i }});
            top = max(top, scores_{{ i }});
            {% endfor %}
{{ flash.update_reference("top", "reference > LOWEST", "step") }}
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
                {% call(first_quad, count) flash.visit_sums(depths, "team_row", true) %}
                for (var quad = thread % LANES; quad < {{ count }}u; quad += LANES) {
                    scores[own * SCORE_PITCH + quad] *= decay;
                }
                {% endcall %}
            }
{{ flash.multiply_values(depths, weight_offset="team_row * WEIGHT_PITCH + ") }}
        }
    }

    let gain = normalizer(head, reference, row_sum(total, thread));
    {% call(first_quad, count) flash.visit_sums(depths, "team_row", false) %}
    for (var quad = thread % LANES; quad < {{ count }}u; quad += LANES) {
        if row == real_row {
            let sum = select(gain * scores[own * SCORE_PITCH + quad], vec4<f32>(), end == 0u);
            {{ output }}[(row * HEADS + head) * (HEAD_DIM / 4u) + {{ first_quad }}u + quad] = sum;
        }
    }
    {% endcall %}
}
