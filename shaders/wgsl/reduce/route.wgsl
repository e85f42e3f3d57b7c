{# Top-k for one row. A score's place is the number of scores that beat it, so there is no sort.
   Those that the best of K groups beat are dropped first, which leaves few more than K. #}
{% include "lib/header.wgsl" %}
{% include "lib/rank.wgsl" %}

const EXPERTS = {{ experts }}u;
const GROUPS = {{ [experts, 32] | min }}u;
const K = {{ k }}u;

// The best rank of each group, and then the number of candidates.
var<workgroup> tallies: array<atomic<u32>, GROUPS + 1u>;
// A rank and its expert. Their order varies, and decides nothing.
var<workgroup> candidates: array<vec2<u32>, EXPERTS>;
var<workgroup> chosen: array<f32, K>;

fn score_rank(row: u32, expert: u32) -> u32 {
    let bits = {{ scores }}[row * EXPERTS + min(expert, EXPERTS - 1u)];
    let is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
    return select(0u, select(rank(bits), 0xffffffffu, is_nan), expert < EXPERTS);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_index(id);
    if row >= {{ rows }} { return; }
    {% set iterations = range((experts + threads - 1) // threads) %}
    {% for iteration in iterations %}
    let rank_{{ iteration }} = score_rank(row, thread + {{ iteration * threads }}u);
    {% endfor %}
    for (var i = thread; i <= GROUPS; i += THREADS) { atomicStore(&tallies[i], 0u); }
    workgroupBarrier();
    {% for iteration in iterations %}
    atomicMax(&tallies[thread % GROUPS], rank_{{ iteration }});
    {% endfor %}
    workgroupBarrier();
    {% for iteration in iterations %}
    if thread + {{ iteration * threads }}u < EXPERTS {
        var ahead = 0u;
        for (var group = 0u; group < GROUPS; group++) {
            ahead += u32(atomicLoad(&tallies[group]) > rank_{{ iteration }});
        }
        if ahead < K { candidates[atomicAdd(&tallies[GROUPS], 1u)] = vec2(rank_{{ iteration }}, thread + {{ iteration * threads }}u); }
    }
    {% endfor %}
    workgroupBarrier();
    let count = atomicLoad(&tallies[GROUPS]);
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
            chosen[place] = unrank(own);
        }
    }
    {% if weights %}
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < K; i++) { total += exp(chosen[i] - chosen[0]); }
    for (var i = thread; i < K; i += THREADS) {
        {{ weights }}[row * K + i] = exp(chosen[i] - chosen[0]) / total;
    }
    {% endif %}
}
