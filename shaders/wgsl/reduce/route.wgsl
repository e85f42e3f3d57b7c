{# Top-k for one row. A score's place is the number of scores that beat it, so there is no sort.
   Those that the best of K tallies beat are dropped first, which leaves few more than K. #}
{% include "lib/header.wgsl" %}
{% include "lib/rank.wgsl" %}

const EXPERTS = {{ experts }}u;
const TALLIES = {{ [experts, 32] | min }}u;
const K = {{ k }}u;

// The best rank among every 32nd expert, and then the number of candidates.
var<workgroup> tallies: array<atomic<u32>, TALLIES + 1u>;
// A rank and its expert. Their order varies, and decides nothing.
var<workgroup> candidates: array<vec2<u32>, EXPERTS>;
// The Kth best tally, or 0 if there is none.
var<workgroup> least: u32;
var<workgroup> chosen: array<f32, K>;

// Returns a rank that is never 0, which stands for an expert that cannot be chosen.
fn rank_with_nan(bits: u32) -> u32 {
    return select(rank(bits), 0xffffffffu, (bits & 0x7fffffffu) > 0x7f800000u);
}

fn score_bits(row: u32, expert: u32) -> u32 {
    {% if sources %}
    // With one row, the clamp lets the two loads start together.
    let source = {{ sources }}[row];
    return select(0u, {{ scores }}[min(source, {{ rows }} - 1u) * EXPERTS + expert], source < {{ rows }});
    {% else %}
    return {{ scores }}[row * EXPERTS + expert];
    {% endif %}
}

fn score_rank(row: u32, expert: u32) -> u32 {
    let own = min(expert, EXPERTS - 1u);
    var bits = score_bits(row, own);
    {% if bias %}
    bits = bitcast<u32>(bitcast<f32>(bits) + {{ bias }}[own]);
    {% endif %}
    return select(0u, rank_with_nan(bits), expert < EXPERTS);
}

{% if groups %}
const GROUP_SIZE = {{ experts // groups.count }}u;
var<workgroup> group_ranks: array<u32, {{ groups.count }}>;

// Ranks a group of experts by the sum of its two best scores. `candidates` has every rank.
fn group_rank(group: u32) -> u32 {
    var best = 0u;
    var second = 0u;
    for (var i = 0u; i < GROUP_SIZE; i++) {
        let own = candidates[group * GROUP_SIZE + i].x;
        second = max(second, min(best, own));
        best = max(best, own);
    }
    return rank_with_nan(bitcast<u32>(unrank(best) + unrank(second)));
}

fn is_in_kept_group(expert: u32) -> bool {
    let group = min(expert, EXPERTS - 1u) / GROUP_SIZE;
    let own = group_ranks[group];
    var ahead = 0u;
    for (var other = 0u; other < {{ groups.count }}u; other++) {
        ahead += u32(group_ranks[other] > select(own, own - 1u, other < group));
    }
    return ahead < {{ groups.kept }}u;
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_index(id);
    if row >= {{ rows }} { return; }
    {% set iterations = range((experts + threads - 1) // threads) %}
    {% for iteration in iterations %}
    var rank_{{ iteration }} = score_rank(row, thread + {{ iteration * threads }}u);
    {% endfor %}
    {% if groups %}
    {% for iteration in iterations %}
    if rank_{{ iteration }} != 0u { candidates[thread + {{ iteration * threads }}u] = vec2(rank_{{ iteration }}, 0u); }
    {% endfor %}
    workgroupBarrier();
    for (var i = thread; i < {{ groups.count }}u; i += THREADS) { group_ranks[i] = group_rank(i); }
    workgroupBarrier();
    {% for iteration in iterations %}
    if !is_in_kept_group(thread + {{ iteration * threads }}u) { rank_{{ iteration }} = 0u; }
    {% endfor %}
    {% endif %}
    if thread == 0u { least = 0u; }
    for (var i = thread; i <= TALLIES; i += THREADS) { atomicStore(&tallies[i], 0u); }
    workgroupBarrier();
    {% for iteration in iterations %}
    atomicMax(&tallies[thread % TALLIES], rank_{{ iteration }});
    {% endfor %}
    workgroupBarrier();
    if thread < TALLIES && TALLIES >= K {
        let own = atomicLoad(&tallies[thread]);
        var ahead = 0u;
        {% for i in range([experts, 32] | min) %}
        ahead += u32(atomicLoad(&tallies[{{ i }}]) > select(own, max(own, 1u) - 1u, {{ i }}u < thread));
        {% endfor %}
        if ahead == K - 1u && own > 0u { least = own; }
    }
    workgroupBarrier();
    {% for iteration in iterations %}
    if rank_{{ iteration }} >= max(least, 1u) {
        candidates[atomicAdd(&tallies[TALLIES], 1u)] = vec2(rank_{{ iteration }}, thread + {{ iteration * threads }}u);
    }
    {% endfor %}
    workgroupBarrier();
    let count = atomicLoad(&tallies[TALLIES]);
    for (var i = thread; i < count; i += THREADS) {
        let own = candidates[i].x;
        let expert = candidates[i].y;
        var place = 0u;
        for (var j = 0u; j < count; j++) {
            let other = candidates[j];
            place += u32(other.x > select(own, own - 1u, other.y < expert));
        }
        if place < K {
            {{ ids }}[row * K + place] = expert;
            chosen[place] = {{ "bitcast<f32>(score_bits(row, expert))" if bias else "unrank(own)" }};
        }
    }
    {% if weights %}
    workgroupBarrier();
    {% if softmax %}
    var highest = chosen[0];
    for (var i = 1u; i < K; i++) { highest = max(highest, chosen[i]); }
    {% endif %}
    {% set term = "exp(chosen[i] - highest)" if softmax else "chosen[i]" %}
    var total = 0.0;
    for (var i = 0u; i < K; i++) { total += {{ term }}; }
    for (var i = thread; i < K; i += THREADS) {
        {{ weights }}[row * K + i] = {{ term }}{% if softmax %} / total{% elif eps %} / (total + {{ eps }}){% endif %};
    }
    {% endif %}
}
