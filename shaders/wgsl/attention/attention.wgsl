{# Attention for one row at a time. A team of threads takes SHARED query heads of one KV head, so
   they share its loads, and a workgroup takes GROUP such heads. Keys come in blocks, assigned to
   SPLITS workgroups by position alone; within a block each of a head's TEAMS teams takes four keys,
   and keeps a running softmax of its own. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/header.wgsl" %}
{% include "lib/keys.wgsl" %}
{{ team_reduce("team_sum", "sum", "vec4<f32>", team, subgroup) }}
{% set hs, cs, vs = range(shared_heads), range(octets), range(value_octets) %}
{# Long int8 values would fill the registers once widened, so they are loaded a key at a time. #}
{% set by_key = v and v.int8 and value_octets > 1 %}

const SHARED = {{ shared_heads }}u;
const SPLITS = {{ splits }}u;
const TEAM = {{ team }}u;
const GROUP = {{ head_teams }}u * SHARED;
const TEAMS = THREADS / TEAM / {{ head_teams }}u;
const BLOCK = 4u * TEAMS;
const QUADS = {{ 2 * value_octets }}u * TEAM;

var<workgroup> team_values: array<vec4<f32>, GROUP * TEAMS * QUADS>;
// The highest score and the sum of weights.
var<workgroup> team_weights: array<vec2<f32>, GROUP * TEAMS>;

struct Octet {
    a: vec4<f32>,
    b: vec4<f32>,
}

{% if k.int8 or (v and v.int8) %}
{% from "lib/int8.wgsl" import int8_reader, int8_quad %}
{{ int8_reader("stored_key", k.name) if k.int8 }}
{{ int8_reader("stored_value", v.name) if v and v.int8 }}
{{ int8_quad(subgroup) }}
{% endif %}
{% for name, source in [["query", q], ["key", k], ["value", v]] if source %}
// Returns eight elements of a head, with zeros past its end.
fn {{ name }}_octet(head: u32, octet: u32) -> Octet {
    const LEN = {{ source.len }}u;
    {% if source.len < 8 * team * (value_octets if name == "value" else octets) %}
    if 8u * octet >= LEN { return Octet(); }
    {% endif %}
    {% if source.len % 8 != 0 %}
    var x: array<f32, 8>;
    for (var i = 0u; i < min(8u, LEN - 8u * octet); i++) {
        let at = head * LEN + 8u * octet + i;
        x[i] = {{ "unpack2x16float(" ~ source.name ~ "[at / 2u])[at % 2u]" if source.half else "bitcast<f32>(" ~ source.name ~ "[at])" }};
    }
    return Octet(vec4(x[0], x[1], x[2], x[3]), vec4(x[4], x[5], x[6], x[7]));
    {% elif source.int8 %}
    let w = stored_{{ name }}(head * (LEN / 8u) + octet);
    return Octet(int8_quad(w.x, w.z), int8_quad(w.y, w.z));
    {% elif source.half %}
    let w = {{ source.name }}[head * (LEN / 8u) + octet];
    return Octet(vec4(unpack2x16float(w.x), unpack2x16float(w.y)), vec4(unpack2x16float(w.z), unpack2x16float(w.w)));
    {% else %}
    let at = head * (LEN / 4u) + 2u * octet;
    return Octet(bitcast<vec4<f32>>({{ source.name }}[at]), bitcast<vec4<f32>>({{ source.name }}[at + 1u]));
    {% endif %}
}
{% endfor %}

fn dot_octet(q: Octet, k: Octet, sum: f32) -> f32 {
    var x = sum;
    {% for part in ["a", "b"] %}
    {% for i in "xyzw" %}
    x = fma(q.{{ part }}.{{ i }}, k.{{ part }}.{{ i }}, x);
    {% endfor %}
    {% endfor %}
    return x;
}

fn add_scaled(sum: Octet, weight: f32, v: Octet) -> Octet {
    return Octet(fma(vec4(weight), v.a, sum.a), fma(vec4(weight), v.b, sum.b));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first_head = workgroup_index(id) % (HEADS / GROUP) * GROUP;
    let split = workgroup_index(id) / (HEADS / GROUP) % SPLITS;
    let row = workgroup_index(id) / (HEADS / GROUP * SPLITS);
    if row >= {{ rows }} { return; }
    let kv_head = first_head / (HEADS / KV_HEADS);
    let team = thread / TEAM % TEAMS;
    // The team's first head, among those of the workgroup.
    let own = thread / (TEAM * TEAMS) * SHARED;
    let lane = thread % TEAM;
    let sequence = sequence_of(row);
    let end = end_of(row);
    let start = first_of(row);
    {% for h in hs %}
    {% for c in cs %}
    let q_{{ h }}_{{ c }} = query_octet(row * HEADS + first_head + own + {{ h }}u, lane + {{ c * team }}u);
    {% endfor %}
    {% for c in vs %}
    var sum_{{ h }}_{{ c }} = Octet();
    {% endfor %}
    var highest_{{ h }} = LOWEST;
    var total_{{ h }} = 0.0;
    {% endfor %}

    let first_block = (start / BLOCK + split) * BLOCK;
    {% if splits > 1 %}
    if first_block >= end { return; }
    {% endif %}
    for (var block = first_block; block < end; block += SPLITS * BLOCK) {
        let keys = block + team + TEAMS * vec4(0u, 1u, 2u, 3u);
        // Slots outside the range may hold NaN, and 0 * NaN is NaN: read a visible key instead.
        let read = clamp(keys, vec4(start), vec4(end - 1u));
        {% for j in range(4) %}
        let head_{{ j }} = slot_of(sequence, read[{{ j }}]) * KV_HEADS + kv_head;
        {% for c in cs %}
        let k_{{ j }}_{{ c }} = key_octet(head_{{ j }}, lane + {{ c * team }}u);
        {% endfor %}
        {% for c in vs if not by_key %}
        let v_{{ j }}_{{ c }} = {% if v %}value_octet(head_{{ j }}, lane + {{ c * team }}u){% else %}k_{{ j }}_{{ c }}{% endif %};
        {% endfor %}
        {% endfor %}
        {% for h in hs %}
        {
            var dots = vec4<f32>();
            {% for c in cs %}
            dots = vec4({% for j in range(4) %}dot_octet(q_{{ h }}_{{ c }}, k_{{ j }}_{{ c }}, dots[{{ j }}]), {% endfor %});
            {% endfor %}
            let scores = select(vec4(LOWEST), scores_of(team_sum(dots, thread)), keys == read);
            let highest = max(max(max(scores.x, scores.y), max(scores.z, scores.w)), highest_{{ h }});
            let weights = select(vec4<f32>(), exp2(scores - highest), keys == read);
            let decay = exp2(highest_{{ h }} - highest);
            highest_{{ h }} = highest;
            total_{{ h }} = fma(total_{{ h }}, decay, (weights.x + weights.y) + (weights.z + weights.w));
            {% for c in vs %}
            sum_{{ h }}_{{ c }} = Octet(decay * sum_{{ h }}_{{ c }}.a, decay * sum_{{ h }}_{{ c }}.b);
            {% for j in range(4) if not by_key %}
            sum_{{ h }}_{{ c }} = add_scaled(sum_{{ h }}_{{ c }}, weights[{{ j }}], v_{{ j }}_{{ c }});
            {% endfor %}
            {% endfor %}
            {% if by_key %}
            for (var j = 0u; j < 4u && block + j * TEAMS < end; j++) {
                let head = vec4(head_0, head_1, head_2, head_3)[j];
                {% for c in vs %}
                sum_{{ h }}_{{ c }} = add_scaled(sum_{{ h }}_{{ c }}, weights[j], value_octet(head, lane + {{ c * team }}u));
                {% endfor %}
            }
            {% endif %}
        }
        {% endfor %}
    }

    {% for h in hs %}
    if lane == 0u { team_weights[(own + {{ h }}u) * TEAMS + team] = vec2(highest_{{ h }}, total_{{ h }}); }
    {% for c in vs %}
    team_values[((own + {{ h }}u) * TEAMS + team) * QUADS + 2u * (lane + {{ c * team }}u)] = sum_{{ h }}_{{ c }}.a;
    team_values[((own + {{ h }}u) * TEAMS + team) * QUADS + 2u * (lane + {{ c * team }}u) + 1u] = sum_{{ h }}_{{ c }}.b;
    {% endfor %}
    {% endfor %}
    workgroupBarrier();
    for (var i = thread; i < GROUP * QUADS; i += THREADS) {
        merge(row * HEADS + first_head + i / QUADS, split, i / QUADS * TEAMS, i % QUADS);
    }
}

// Joins the teams' results for four elements of a head.
fn merge(head: u32, split: u32, first_team: u32, quad: u32) {
    var highest = LOWEST;
    for (var team = 0u; team < TEAMS; team++) {
        highest = max(highest, team_weights[first_team + team].x);
    }
    var total = 0.0;
    var sum = vec4<f32>();
    for (var team = 0u; team < TEAMS; team++) {
        let weights = team_weights[first_team + team];
        let share = exp2(weights.x - highest);
        total = fma(share, weights.y, total);
        sum = fma(vec4(share), team_values[(first_team + team) * QUADS + quad], sum);
    }
    {% if splits > 1 %}
    let part = head * SPLITS + split;
    if quad == 0u { {{ split_weights }}[part] = vec2(highest, total); }
    {% else %}
    let part = head;
    sum *= normalizer(head % HEADS, highest, total);
    {% endif %}
    {% for i in range(4) %}
    if 4u * quad + {{ i }}u < VALUE_DIM { {{ output }}[part * VALUE_DIM + 4u * quad + {{ i }}u] = sum[{{ i }}]; }
    {% endfor %}
}
