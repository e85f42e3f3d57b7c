{# The gated delta rule, row by row. Columns of a head's matrix are independent, so a team of threads
   keeps four of them in registers through all rows, and a workgroup has TEAMS teams of one head.

   Rows come in chunks. What does not depend on the matrix is made for a whole chunk at once, a
   team to each row, and the steps from row to row then wait only for workgroup memory. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/header.wgsl" %}
{% include "lib/delta.wgsl" %}
{{ team_reduce("team_sum", "sum", "vec4<f32>", team, subgroup) }}
{% set js = range(own_quads) %}

const SLOTS = {{ slots }}u;
const TEAM = {{ team }}u;
const TEAMS = THREADS / TEAM;
const PARTS = (VALUE_QUADS + TEAMS - 1u) / TEAMS;
const PITCH = {{ own_quads }}u * TEAM;

// The chunk's queries and keys, normalized and with zeros past their end.
var<workgroup> queries: array<vec4<f32>, CHUNK * PITCH>;
var<workgroup> keys: array<vec4<f32>, CHUNK * PITCH>;
var<workgroup> values: array<vec4<f32>, CHUNK * TEAMS>;
// The dot product of each row's query and key.
var<workgroup> overlaps: array<f32, CHUNK>;
// Each row's decay and beta.
var<workgroup> factors: array<vec2<f32>, CHUNK>;
// The slot that each row starts from, and the one that it stores into.
var<workgroup> places: array<vec2<u32>, CHUNK>;

fn own_element(x: vec4<f32>, lane: u32) -> f32 {
    let pair = select(x.xy, x.zw, lane % 4u >= 2u);
    return select(pair.x, pair.y, lane % 2u == 1u);
}

// Returns the thread's own element of the team's sum, which takes fewer exchanges than all four.
fn own_sum(x: vec4<f32>, thread: u32) -> f32 {
    {% if team <= subgroup %}
    let is_high = thread % 4u >= 2u;
    let is_odd = thread % 2u == 1u;
    let pair = select(x.xy, x.zw, is_high) + subgroupShuffleXor(select(x.zw, x.xy, is_high), 2u);
    var sum = select(pair.x, pair.y, is_odd) + subgroupShuffleXor(select(pair.y, pair.x, is_odd), 1u);
    {% for distance in [4, 8, 16] if distance < team %}
    sum += subgroupShuffleXor(sum, {{ distance }}u);
    {% endfor %}
    return sum;
    {% else %}
    return own_element(team_sum(x, thread), thread);
    {% endif %}
}

fn key_quad(first: u32, quad: u32) -> vec4<f32> {
    return select(vec4<f32>(), {{ qkv }}[first + min(quad, KEY_QUADS - 1u)], quad < KEY_QUADS);
}

fn stage(row: u32, at: u32, head: u32, first_quad: u32, thread: u32) {
    let lane = thread % TEAM;
    {% for j in js %}
    let q_{{ j }} = key_quad(query_start(row, key_head_of(head)), lane + {{ j * team }}u);
    let k_{{ j }} = key_quad(key_start(row, key_head_of(head)), lane + {{ j * team }}u);
    {% endfor %}
    for (var i = lane; i < TEAMS && at < CHUNK; i += TEAM) {
        let quad = head * VALUE_QUADS + min(first_quad + i, VALUE_QUADS - 1u);
        values[at * TEAMS + i] = {{ qkv }}[row * ROW_QUADS + FIRST_VALUE + quad];
    }
    var sums = vec4<f32>();
    {% for j in js %}
    {% for c in "xyzw" %}
    sums = fma(vec4(q_{{ j }}.{{ c }}, k_{{ j }}.{{ c }}, q_{{ j }}.{{ c }}, 0.0), vec4(q_{{ j }}.{{ c }}, k_{{ j }}.{{ c }}, k_{{ j }}.{{ c }}, 0.0), sums);
    {% endfor %}
    {% endfor %}
    sums = team_sum(sums, thread);
    let q_scale = inverseSqrt(sums.x + {{ eps }}) * {{ scale }};
    let k_scale = inverseSqrt(sums.y + {{ eps }});
    if at < CHUNK {
        {% for j in js %}
        queries[at * PITCH + lane + {{ j * team }}u] = q_{{ j }} * q_scale;
        keys[at * PITCH + lane + {{ j * team }}u] = k_{{ j }} * k_scale;
        {% endfor %}
        if lane == 0u { overlaps[at] = sums.z * q_scale * k_scale; }
    }
}

{# Runs `caller` on each of the thread's lines of the matrix, with its place in a slot. #}
{% macro for_each_line(slot) %}
    let first_line = ({{ slot }} * HEADS + head) * KEY_QUADS + lane;
    {% for j in js %}
    if lane + {{ j * team }}u < KEY_QUADS {
        {% for c in "xyzw" %}
        {{ caller("m_" ~ j ~ c, "(4u * (first_line + " ~ j * team ~ "u) + " ~ loop.index0 ~ "u) * VALUE_QUADS + quad") }}
        {% endfor %}
    }
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup_index(id) / PARTS;
    if head >= HEADS { return; }
    let team = thread / TEAM;
    let lane = thread % TEAM;
    let first_quad = workgroup_index(id) % PARTS * TEAMS;
    let quad = first_quad + team;
    let is_real = quad < VALUE_QUADS;
    {% for j in js %}
    {% for c in "xyzw" %}
    var m_{{ j }}{{ c }} = vec4<f32>();
    {% endfor %}
    {% endfor %}

    for (var first = 0u; first < {{ rows }}; first += CHUNK) {
        let count = min(CHUNK, {{ rows }} - first);
        let row = first + min(thread, count - 1u);
        let gates = vec2({{ log_decay }}[row * HEADS + head], {{ beta }}[row * HEADS + head]);
        let ends = vec2({{ starts }}[row], {{ ends }}[row]);
        workgroupBarrier();
        for (var at = 0u; at < count; at += TEAMS) {
            stage(first + min(at + team, count - 1u), at + team, head, first_quad, thread);
        }
        if thread < count {
            factors[thread] = vec2(exp(gates.x), gates.y);
            places[thread] = ends;
        }
        workgroupBarrier();
        for (var at = 0u; at < count; at++) {
            let place = places[at];
            let factor = factors[at];
            let value = values[at * TEAMS + team];
            {% for j in js %}
            let q_{{ j }} = queries[at * PITCH + lane + {{ j * team }}u];
            let k_{{ j }} = keys[at * PITCH + lane + {{ j * team }}u];
            {% endfor %}
            if place.x != PADDING {
                {% for j in js %}
                {% for c in "xyzw" %}
                m_{{ j }}{{ c }} = vec4<f32>();
                {% endfor %}
                {% endfor %}
                if place.x < SLOTS && is_real {
                    {% call(line, index) for_each_line("place.x") %}{{ line }} = {{ state }}[{{ index }}];{% endcall %}
                }
            }
            // The query reads the old matrix too, and what the row adds is made up for below.
            var recalled = vec4<f32>();
            var answer = vec4<f32>();
            {% for j in js %}
            {% for c in "xyzw" %}
            recalled = fma(vec4(k_{{ j }}.{{ c }}), m_{{ j }}{{ c }}, recalled);
            answer = fma(vec4(q_{{ j }}.{{ c }}), m_{{ j }}{{ c }}, answer);
            {% endfor %}
            {% endfor %}
            recalled = team_sum(recalled, thread);
            let own_answer = own_sum(answer, thread);
            let change = factor.y * fma(vec4(-factor.x), recalled, value);
            {% for j in js %}
            {% for c in "xyzw" %}
            m_{{ j }}{{ c }} = fma(vec4(k_{{ j }}.{{ c }}), change, factor.x * m_{{ j }}{{ c }});
            {% endfor %}
            {% endfor %}
            let result = fma(overlaps[at], own_element(change, lane), factor.x * own_answer);
            if is_real && lane < 4u {
                {{ output }}[4u * (((first + at) * HEADS + head) * VALUE_QUADS + quad) + lane] = result;
            }
            if place.y < SLOTS && is_real {
                {% call(line, index) for_each_line("place.y") %}{{ state }}[{{ index }}] = {{ line }};{% endcall %}
            }
        }
    }
}
