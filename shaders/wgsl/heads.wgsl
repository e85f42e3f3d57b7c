{# Normalizes, rotates and stores heads, a team of threads to each. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/head.wgsl" %}
{{ team_reduce("head_sum", "sum", "f32", team, subgroup) }}

const TEAM = {{ team }}u;
const LEN = {{ len }}u;
{% set turns = (len + 2 * team - 1) // (2 * team) %}

{% for lane in lanes %}
{% set l = loop.index0 %}
fn weighted_{{ l }}(head: u32, i: u32) -> f32 {
    return {{ lane.input }}[head * LEN + i]{% if lane.norm %} * {{ lane.norm.weight }}[i]{% endif %};
}

fn rotated_{{ l }}(row: u32, head: u32, i: u32) -> f32 {
    let x = weighted_{{ l }}(head, i);
    {% if lane.rope %}
    const PAIRS = {{ lane.rope.pairs }}u;
    if i >= 2u * PAIRS { return x; }
    {% if lane.rope.interleaved %}
    let pair = i / 2u;
    let partner = i ^ 1u;
    {% else %}
    let pair = i % PAIRS;
    let partner = (i + PAIRS) % (2u * PAIRS);
    {% endif %}
    let cosine = {{ lane.rope.rotations }}[2u * PAIRS * row + pair];
    let sine = {{ lane.rope.rotations }}[2u * PAIRS * row + PAIRS + pair];
    return fma(x, cosine, weighted_{{ l }}(head, partner) * select(sine, -sine, i < partner));
    {% else %}
    return x;
    {% endif %}
}

fn lane_{{ l }}(row: u32, block: u32, thread: u32) {
    const HEADS = {{ lane.heads }}u;
    let wanted = block * (THREADS / TEAM) + thread / TEAM;
    let head = row * HEADS + min(wanted, HEADS - 1u);
    let slot = {{ lane.slots ~ "[row]" if lane.slots else "row" }};
    var factor = 1.0;
    {% if lane.norm %}
    var squares = 0.0;
    for (var turn = 0u; turn < {{ 2 * turns }}u; turn++) {
        let i = turn * TEAM + thread % TEAM;
        let x = select(0.0, {{ lane.input }}[head * LEN + min(i, LEN - 1u)], i < LEN);
        squares = fma(x, x, squares);
    }
    factor = inverseSqrt(fma(head_sum(squares, thread), 1.0 / f32(LEN), {{ lane.norm.eps }}));
    {% endif %}
    let is_stored = wanted < HEADS{% if lane.slots %} && slot < {{ lane.entries }}u{% endif %};
    for (var turn = 0u; turn < {{ turns }}u; turn++) {
        let i = 2u * (turn * TEAM + thread % TEAM);
        let two = factor * vec2(rotated_{{ l }}(row, head, min(i, LEN - 1u)), rotated_{{ l }}(row, head, min(i + 1u, LEN - 1u)));
        if !is_stored || i >= LEN { continue; }
        let at = (slot * HEADS + wanted) * LEN + i;
        {% if lane.half %}
        {{ lane.output }}[at / 2u] = pack2x16float(two);
        {% else %}
        {{ lane.output }}[at] = two.x;
        if i + 1u < LEN { {{ lane.output }}[at + 1u] = two.y; }
        {% endif %}
    }
}
{% endfor %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = unfold(id) / {{ blocks }}u;
    let block = unfold(id) % {{ blocks }}u;
    if row >= {{ rows }} { return; }
    {% for lane in lanes %}
    {{ "else " if not loop.first }}if block < {{ lane.first_block + lane.blocks }}u {
        lane_{{ loop.index0 }}(row, block - {{ lane.first_block }}u, thread);
    }
    {% endfor %}
}
