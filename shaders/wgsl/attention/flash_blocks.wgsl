{# Attention to selected blocks on the matrix units, over an f16 or int8 KV cache. Rows see different
   keys, so the rows of a matrix are the query heads that share a KV head in one row. Each of TEAMS
   subgroups has a stretch of the head's elements, both in the scores and in the sums. A thread has
   four keys of a step. lib/flash.wgsl explains the method. #}
{% import "lib/flash.wgsl" as flash %}
{% include "lib/header.wgsl" %}
{% include "lib/keys.wgsl" %}
{% set size = matrix_size %}
{% set depths = range(head_dim // size // teams) %}
{{ flash.declare_constants(block // 4) }}
const TEAMS = {{ teams }}u;
const GROUP = HEADS / KV_HEADS;
const TILES = (GROUP + SIZE - 1u) / SIZE;
// The quads of a head that each team has.
const STRETCH = HEAD_DIM / 4u / TEAMS;

// The two parts of the queries at first, then a step's keys followed by its values.
var<workgroup> staged: array<vec4<f16>, 2u * BLOCK * PITCH>;
// Each team's part of the scores.
var<workgroup> scores: array<vec4<f32>, TEAMS * SIZE * SCORE_PITCH>;
var<workgroup> weights: array<vec4<f16>, SIZE * WEIGHT_PITCH>;

{% call(remainder) flash.declare_staging() %}
        staged[(SIZE + thread / LANES) * PITCH + quad] = {{ remainder }};
{% endcall %}

{# Slots past the end may hold NaN, and 0 * NaN is NaN: read the last key instead. #}
{% macro load_block(first) %}
    {% for n in flash.loads %}
    let i_{{ n }} = thread + {{ n * threads }}u;
    let slot_{{ n }} = slot_of(sequence_of(row), min({{ first }} + i_{{ n }} / (HEAD_DIM / 8u), end - 1u));
    {% endfor %}
    {% for n in flash.loads %}
    let at_{{ n }} = (slot_{{ n }} * KV_HEADS + kv_head) * (HEAD_DIM / 8u) + i_{{ n }} % (HEAD_DIM / 8u);
{{ flash.load_octets(n, "at_" ~ n) }}
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    if workgroup_index(id) >= {{ rows }} * KV_HEADS * TILES { return; }
    // Late rows see the most keys, so they go first.
    let row = {{ rows }} - 1u - workgroup_index(id) / (KV_HEADS * TILES);
    let kv_head = workgroup_index(id) / TILES % KV_HEADS;
    let own = thread / LANES;
    let lane = thread % LANES;
    let wanted = workgroup_index(id) % TILES * SIZE + own;
    let head = row * HEADS + kv_head * GROUP + min(wanted, GROUP - 1u);
    let end = end_of(row);
    if end == 0u {
        for (var quad = lane; quad < HEAD_DIM / 4u && wanted < GROUP; quad += LANES) {
            {{ output }}[head * (HEAD_DIM / 4u) + quad] = vec4<f32>();
        }
        return;
    }
    // Where subgroups are smaller than planned for, the extra ones repeat the work of others.
    let team = subgroup % TEAMS;
{{ flash.declare_registers() }}
    {
{{ load_block("0u") }}
    }
    if thread == 0u { atomicStore(&rescale_at[0], 0u); }
    let factor = stage_query(head, thread);
    workgroupBarrier();
    {% for d in depths %}
    let q_{{ d }} = coopLoadT<Left>(&staged[team * STRETCH + {{ d * size // 4 }}u], PITCH);
    let remainder_{{ d }} = coopLoadT<Left>(&staged[SIZE * PITCH + team * STRETCH + {{ d * size // 4 }}u], PITCH);
    var sums_{{ d }} = Sums();
    {% endfor %}
    var reference = LOWEST;
    var total = 0.0;

    for (var first = 0u; first < end; first += BLOCK) {
{{ flash.stage_block() }}
{{ load_block("first + BLOCK") }}
{{ flash.multiply_keys(depths, "team * SIZE", offset="team * STRETCH + ") }}

        var dots = vec4<f32>();
        {% for part in range(teams) %}
        dots += scores[({{ part }}u * SIZE + own) * SCORE_PITCH + lane];
        {% endfor %}
        let scored = select(vec4(LOWEST), factor * dots, first + 4u * lane + vec4(0u, 1u, 2u, 3u) < vec4(end));
{{ flash.update_reference("scored", "first > 0u", "first") }}
        let added = exp2(scored - reference);
        weights[own * WEIGHT_PITCH + lane] = vec4<f16>(added);
        total = fma(total, decay, (added.x + added.y) + (added.z + added.w));
        workgroupBarrier();

        if first > 0u && atomicLoad(&rescale_at[0]) == first {
            {% call(first_quad, count) flash.visit_sums(depths, "team * SIZE", true) %}
            for (var part = 0u; part < TEAMS && lane < {{ count }}u; part++) {
                scores[(part * SIZE + own) * SCORE_PITCH + lane] *= decay;
            }
            {% endcall %}
        }
{{ flash.multiply_values(depths, offset="team * STRETCH + ") }}
    }

    let gain = 1.0 / row_sum(total, thread);
    {% call(first_quad, count) flash.visit_sums(depths, "team * SIZE", false) %}
    for (var part = 0u; part < TEAMS && lane < {{ count }}u; part++) {
        if wanted < GROUP {
            {{ output }}[head * (HEAD_DIM / 4u) + part * STRETCH + lane + {{ first_quad }}u] = gain * scores[(part * SIZE + own) * SCORE_PITCH + lane];
        }
    }
    {% endcall %}
}
