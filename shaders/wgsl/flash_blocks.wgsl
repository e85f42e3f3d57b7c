{# Attention to chosen blocks on the matrix units, over an f16 or int8 cache. Rows see different keys, so
   the lines of a matrix are the query heads that share a KV head in one row. Each of TEAMS
   subgroups has a stretch of the head's elements, both in the scores and in the sums.

   Queries and the softmax are kept as in flash.wgsl. #}
{% from "lib/macros.wgsl" import team_reduce, f16_gain %}
{% include "lib/head.wgsl" %}
{% include "lib/keys.wgsl" %}
{% set size = matrices %}
{% set depths, key_fragments = range(len // size // teams), range(block // size) %}
{% set turns = range((block * len // 8 + threads - 1) // threads) %}
{{ team_reduce("head_max", "max", "f32", block // 4, subgroup) }}
{{ team_reduce("head_sum", "sum", "f32", block // 4, subgroup) }}
{{ f16_gain() }}

alias Left = coop_mat{{ size }}x{{ size }}<f16, A>;
alias Right = coop_mat{{ size }}x{{ size }}<f16, B>;
alias Sums = coop_mat{{ size }}x{{ size }}<f32, C>;

const SIZE = {{ size }}u;
const TEAMS = {{ teams }}u;
const BLOCK = {{ block }}u;
const GROUP = HEADS / KV_HEADS;
const TILES = (GROUP + SIZE - 1u) / SIZE;
// How many threads share a head's softmax. Each has four keys of a step.
const LANES = BLOCK / 4u;
// Lengths in quads, padded to spare the memory's banks.
const STRETCH = LEN / 4u / TEAMS;
const PITCH = LEN / 4u + 2u;
const SCORE_PITCH = LANES + 1u;
const WEIGHT_PITCH = LANES + 2u;

// The two parts of the queries at first, then a step's keys followed by its values.
var<workgroup> staged: array<vec4<f16>, 2u * BLOCK * PITCH>;
// Each team's part of the scores.
var<workgroup> scores: array<vec4<f32>, TEAMS * SIZE * SCORE_PITCH>;
var<workgroup> weights: array<vec4<f16>, SIZE * WEIGHT_PITCH>;
// The last step at which some head asked for a rescale. It fills 16 bytes to keep the others aligned.
var<workgroup> rescale_at: array<atomic<u32>, 4>;

{% include "lib/staging.wgsl" %}

// Stages a head's query, and gives the factor that turns its dot products into scores.
fn stage_query(head: u32, thread: u32) -> f32 {
    var largest = vec4<f32>();
    for (var quad = thread % LANES; quad < LEN / 4u; quad += LANES) {
        largest = max(largest, abs({{ q }}[head * (LEN / 4u) + quad]));
    }
    let gain = f16_gain(head_max(max(max(largest.x, largest.y), max(largest.z, largest.w)), thread));
    for (var quad = thread % LANES; quad < LEN / 4u; quad += LANES) {
        let whole = gain * {{ q }}[head * (LEN / 4u) + quad];
        let leading = bitcast<vec4<f32>>(bitcast<vec4<u32>>(whole) & vec4(0xffffe000u));
        staged[thread / LANES * PITCH + quad] = vec4<f16>(leading);
        staged[(SIZE + thread / LANES) * PITCH + quad] = vec4<f16>(whole - leading);
    }
    return {{ scale }} * LOG2_E / gain;
}

{# Slots past the end may hold NaN, and 0 * NaN is NaN: read the last key instead. #}
{% macro load_step(first) %}
    {% for turn in turns %}
    let i_{{ turn }} = thread + {{ turn * threads }}u;
    let slot_{{ turn }} = slot_of(sequence_of(row), min({{ first }} + i_{{ turn }} / (LEN / 8u), end - 1u));
    {% endfor %}
    {% for turn in turns %}
    let at_{{ turn }} = (slot_{{ turn }} * KV_HEADS + kv_head) * (LEN / 8u) + i_{{ turn }} % (LEN / 8u);
    key_{{ turn }} = {{ "stored_key(at_" ~ turn ~ ")" if int8 else k ~ "[at_" ~ turn ~ "]" }};
    value_{{ turn }} = {{ "stored_value(at_" ~ turn ~ ")" if int8 else v ~ "[at_" ~ turn ~ "]" }};
    {% endfor %}
{% endmacro %}
{# Passes the sums through `scores`, and runs `caller` on each quad of the thread's head. #}
{% macro for_each_sum(reload) %}
    {% for fragments in depths | batch(block // size) %}
    {% for d in fragments %}
    coopStoreT(sums_{{ d }}, &scores[team * SIZE * SCORE_PITCH + {{ loop.index0 * size // 4 }}u], SCORE_PITCH);
    {% endfor %}
    workgroupBarrier();
    for (var part = 0u; part < TEAMS && lane < {{ fragments | length * size // 4 }}u; part++) {
        {{ caller("scores[(part * SIZE + own) * SCORE_PITCH + lane]", "part * STRETCH + lane + " ~ fragments[0] * size // 4 ~ "u") }}
    }
    workgroupBarrier();
    {% if reload %}
    {% for d in fragments %}
    sums_{{ d }} = coopLoadT<Sums>(&scores[team * SIZE * SCORE_PITCH + {{ loop.index0 * size // 4 }}u], SCORE_PITCH);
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
    if unfold(id) >= {{ rows }} * KV_HEADS * TILES { return; }
    // Late rows see the most keys, so they go first.
    let row = {{ rows }} - 1u - unfold(id) / (KV_HEADS * TILES);
    let kv_head = unfold(id) / TILES % KV_HEADS;
    let own = thread / LANES;
    let lane = thread % LANES;
    let wanted = unfold(id) % TILES * SIZE + own;
    let head = row * HEADS + kv_head * GROUP + min(wanted, GROUP - 1u);
    let end = end_of(row);
    if end == 0u {
        for (var quad = lane; quad < LEN / 4u && wanted < GROUP; quad += LANES) {
            {{ output }}[head * (LEN / 4u) + quad] = vec4<f32>();
        }
        return;
    }
    // Where subgroups are smaller than planned for, the extra ones repeat the work of others.
    let team = subgroup % TEAMS;
    {% for turn in turns %}
    var key_{{ turn }}: {{ "vec3" if int8 else "vec4" }}<u32>;
    var value_{{ turn }}: {{ "vec3" if int8 else "vec4" }}<u32>;
    {% endfor %}
    {
{{ load_step("0u") }}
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
        workgroupBarrier();
        {% for turn in turns %}
        keep(0u, thread + {{ turn * threads }}u, key_{{ turn }});
        keep(BLOCK, thread + {{ turn * threads }}u, value_{{ turn }});
        {% endfor %}
        workgroupBarrier();
{{ load_step("first + BLOCK") }}
        {% for j in key_fragments %}
        var dots_{{ j }} = Sums();
        {% endfor %}
        {% for d in depths %}
        {% for j in key_fragments %}
        let k_{{ d }}_{{ j }} = coopLoad<Right>(&staged[{{ j * size }}u * PITCH + team * STRETCH + {{ d * size // 4 }}u], PITCH);
        dots_{{ j }} = coopMultiplyAdd(q_{{ d }}, k_{{ d }}_{{ j }}, dots_{{ j }});
        {% endfor %}
        {% for j in key_fragments %}
        dots_{{ j }} = coopMultiplyAdd(remainder_{{ d }}, k_{{ d }}_{{ j }}, dots_{{ j }});
        {% endfor %}
        {% endfor %}
        {% for j in key_fragments %}
        coopStoreT(dots_{{ j }}, &scores[team * SIZE * SCORE_PITCH + {{ j * size // 4 }}u], SCORE_PITCH);
        {% endfor %}
        workgroupBarrier();

        var dots = vec4<f32>();
        {% for part in range(teams) %}
        dots += scores[({{ part }}u * SIZE + own) * SCORE_PITCH + lane];
        {% endfor %}
        let scored = select(vec4(LOWEST), factor * dots, first + 4u * lane + vec4(0u, 1u, 2u, 3u) < vec4(end));
        let highest = head_max(max(max(scored.x, scored.y), max(scored.z, scored.w)), thread);
        var decay = 1.0;
        if highest > reference + 8.0 {
            if first > 0u { atomicStore(&rescale_at[0], first); }
            decay = exp2(reference - highest);
            reference = highest;
        }
        let added = exp2(scored - reference);
        weights[own * WEIGHT_PITCH + lane] = vec4<f16>(added);
        total = fma(total, decay, (added.x + added.y) + (added.z + added.w));
        workgroupBarrier();

        if first > 0u && atomicLoad(&rescale_at[0]) == first {
            {% call(sum, quad) for_each_sum(true) %}{{ sum }} *= decay;{% endcall %}
        }
        {% for j in key_fragments %}
        let p_{{ j }} = coopLoadT<Left>(&weights[{{ j * size // 4 }}u], WEIGHT_PITCH);
        {% for d in depths %}
        sums_{{ d }} = coopMultiplyAdd(p_{{ j }}, coopLoadT<Right>(&staged[(BLOCK + {{ j * size }}u) * PITCH + team * STRETCH + {{ d * size // 4 }}u], PITCH), sums_{{ d }});
        {% endfor %}
        {% endfor %}
    }

    let gain = 1.0 / head_sum(total, thread);
    {% call(sum, quad) for_each_sum(false) %}
    if wanted < GROUP { {{ output }}[head * (LEN / 4u) + {{ quad }}] = gain * {{ sum }}; }
    {% endcall %}
}
