{# Top-k for one row. A score's place is the number of scores that beat it, so there is no sort. #}
{% include "lib/head.wgsl" %}
{% include "lib/rank.wgsl" %}

const EXPERTS = {{ experts }}u;
const QUADS = (EXPERTS + 3u) / 4u;
const K = {{ k }}u;

var<workgroup> ranks: array<vec4<u32>, QUADS>;
var<workgroup> chosen: array<f32, K>;

fn score_rank(row: u32, expert: u32) -> u32 {
    let bits = {{ scores }}[row * EXPERTS + min(expert, EXPERTS - 1u)];
    let is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
    return select(0u, select(rank(bits), 0xffffffffu, is_nan), expert < EXPERTS);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(id);
    if row >= {{ rows }} { return; }
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        ranks[quad] = vec4({% for i in range(4) %}score_rank(row, 4u * quad + {{ i }}u), {% endfor %});
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let own = ranks[expert / 4u][expert % 4u];
        var ahead = vec4(0u);
        for (var quad = 0u; quad < QUADS; quad++) {
            let is_earlier = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(expert);
            ahead += select(vec4(0u), vec4(1u), ranks[quad] > select(vec4(own), vec4(own - 1u), is_earlier));
        }
        let place = ahead.x + ahead.y + ahead.z + ahead.w;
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
