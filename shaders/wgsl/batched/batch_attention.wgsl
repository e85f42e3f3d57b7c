{# Attention within each sequence of a batch, with a running softmax.

   A workgroup has some queries of one head, and stages a block of keys and values at a time. A
   team divides each head of its queries among its threads, and takes four keys at once. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/header.wgsl" %}
{{ team_reduce("team_sum", "sum", "vec4<f32>", team, subgroup) }}
{% set rs, teams = range(team_queries), threads // team %}
{% set key_parts, value_parts = range((key_quads + team - 1) // team), range((value_quads + team - 1) // team) %}

const TEAM = {{ team }}u;
const QUERIES = {{ queries }}u;
const KEYS = {{ keys }}u;
const HEADS = {{ heads }}u;
const KEY_QUADS = {{ key_quads }}u;
const VALUE_QUADS = {{ value_quads }}u;
const BLOCK = {{ block }}u;
const TILE = {{ teams * team_queries }}u;
const TILES = (QUERIES + TILE - 1u) / TILE;
// Masks are often made of the lowest float itself, which must still count as a score.
const LOWEST_SCORE = -0x1.fffffep+127f;
const MINUS_INFINITY = 0xff800000u;

var<workgroup> staged_keys: array<vec4<f32>, BLOCK * KEY_QUADS>;
var<workgroup> staged_values: array<vec4<f32>, BLOCK * VALUE_QUADS>;

{# A thread's quad of a head. The last quad stands in for any past the end. #}
{% macro own(part, quads) %}{{ "lane + " ~ part * team ~ "u" if quads % team == 0 else "min(lane + " ~ part * team ~ "u, " ~ (quads - 1) ~ "u)" }}{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let sequence_head = workgroup_index(id) / TILES;
    if sequence_head >= {{ rows }} { return; }
    let batch = sequence_head / HEADS;
    let head = sequence_head % HEADS;
    let lane = thread % TEAM;
    {% for r in rs %}
    let wanted_{{ r }} = workgroup_index(id) % TILES * TILE + thread / TEAM + {{ r * teams }}u;
    let query_{{ r }} = min(wanted_{{ r }}, QUERIES - 1u);
    let entry_{{ r }} = (batch * QUERIES + query_{{ r }}) * HEADS + head;
    {% for p in key_parts %}
    let q_{{ r }}_{{ p }} = select(vec4<f32>(), {{ scale }} * {{ q }}[entry_{{ r }} * KEY_QUADS + {{ own(p, key_quads) }}], KEY_QUADS > lane + {{ p * team }}u);
    {% endfor %}
    {% for p in value_parts %}
    var sums_{{ r }}_{{ p }} = vec4<f32>();
    {% endfor %}
    var highest_{{ r }} = LOWEST_SCORE;
    var total_{{ r }} = 0.0;
    {% endfor %}

    for (var first = 0u; first < KEYS; first += BLOCK) {
        workgroupBarrier();
        {% for name, from, quads in [("staged_keys", k, key_quads), ("staged_values", v, value_quads)] %}
        {% for start in range(0, block * quads, threads) %}
        if {{ block * quads }}u > thread + {{ start }}u {
            let i = thread + {{ start }}u;
            {{ name }}[i] = {{ from }}[((batch * KEYS + min(first + i / {{ quads }}u, KEYS - 1u)) * HEADS + head) * {{ quads }}u + i % {{ quads }}u];
        }
        {% endfor %}
        {% endfor %}
        workgroupBarrier();
        for (var at = 0u; at < min(BLOCK, KEYS - first); at += 4u) {
            let four = first + at + vec4(0u, 1u, 2u, 3u);
            {% for r in rs %}
            var scores_{{ r }} = vec4<f32>();
            {% endfor %}
            {% for j in range(4) %}
            {% for p in key_parts %}
            let key_{{ j }}_{{ p }} = staged_keys[(at + {{ j }}u) * KEY_QUADS + {{ own(p, key_quads) }}];
            {% for r in rs %}
            scores_{{ r }}[{{ j }}] = {% for c in "xyzw" %}fma(q_{{ r }}_{{ p }}.{{ c }}, key_{{ j }}_{{ p }}.{{ c }}, {% endfor %}scores_{{ r }}[{{ j }}]))));
            {% endfor %}
            {% endfor %}
            {% endfor %}
            {% for r in rs %}
            var weights_{{ r }}: vec4<f32>;
            {
                var scores = team_sum(scores_{{ r }}, thread);
                var is_seen = vec4(KEYS) > four;
                {% if bias %}
                let places = batch * {{ bias[1][0] }}u + head * {{ bias[1][1] }}u + query_{{ r }} * {{ bias[1][2] }}u + min(four, vec4(KEYS - 1u)) * {{ bias[1][3] }}u;
                let terms = vec4({% for c in "xyzw" %}{{ bias[0] }}[places.{{ c }}], {% endfor %});
                is_seen = select(vec4(false), is_seen, bitcast<vec4<u32>>(terms) != vec4(MINUS_INFINITY));
                scores += terms;
                {% endif %}
                scores = select(vec4(LOWEST_SCORE), scores, is_seen);
                let highest = max(highest_{{ r }}, max(max(scores.x, scores.y), max(scores.z, scores.w)));
                let kept = exp(highest_{{ r }} - highest);
                weights_{{ r }} = select(vec4<f32>(), exp(scores - highest), is_seen);
                total_{{ r }} = total_{{ r }} * kept + dot(weights_{{ r }}, vec4(1.0));
                highest_{{ r }} = highest;
                {% for p in value_parts %}
                sums_{{ r }}_{{ p }} *= kept;
                {% endfor %}
            }
            {% endfor %}
            {% for j in range(4) %}
            {% for p in value_parts %}
            let value_{{ j }}_{{ p }} = staged_values[(at + {{ j }}u) * VALUE_QUADS + {{ own(p, value_quads) }}];
            {% for r in rs %}
            sums_{{ r }}_{{ p }} = fma(vec4(weights_{{ r }}[{{ j }}]), value_{{ j }}_{{ p }}, sums_{{ r }}_{{ p }});
            {% endfor %}
            {% endfor %}
            {% endfor %}
        }
    }

    {% for r in rs %}
    {% for p in value_parts %}
    if wanted_{{ r }} == query_{{ r }} && VALUE_QUADS > lane + {{ p * team }}u {
        // The highest score adds 1 to the total, so a lower total means that no key was seen.
        {{ output }}[entry_{{ r }} * VALUE_QUADS + lane + {{ p * team }}u] = sums_{{ r }}_{{ p }} / max(total_{{ r }}, 0.5);
    }
    {% endfor %}
    {% endfor %}
}
