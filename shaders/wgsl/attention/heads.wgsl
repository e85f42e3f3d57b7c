{# Normalizes heads, applies RoPE and stores them, with a team of threads for each head. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/header.wgsl" %}
{{ team_reduce("head_sum", "sum", "f32", team, subgroup) }}
{% if transforms | selectattr("int8") | list %}
{{ team_reduce("block_max", "max", "vec2<u32>", 8, subgroup) }}

// Eight threads share a block of an int8 KV cache, with four values each. Returns the thread's word
// of bytes, and the block's word of scales.
fn round_to_int8(four: vec4<f32>, thread: u32) -> vec2<u32> {
    // Magnitudes are compared as bits, since a maximum of floats would drop a NaN.
    let sizes = bitcast<vec4<u32>>(four) & vec4(0x7fffffffu);
    let own = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    let is_second = thread % 8u >= 4u;
    let largest = block_max(select(vec2(own, 0u), vec2(0u, own), is_second), thread);
    let least = max(bitcast<vec2<f32>>(largest), vec2(1e-30f)) * (1.0 / 127.0);
    let rounded = (bitcast<vec2<u32>>(least) + vec2(0xfffffu)) & vec2(0xfff00000u);
    let scales = select(rounded, vec2(0x7fc00000u), largest >= vec2(0x7f800000u));
    let gain = 1.0 / bitcast<f32>(select(scales.x, scales.y, is_second));
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    let q = bitcast<vec4<u32>>(fma(four, vec4(gain), vec4(12582912.0))) & vec4(255u);
    return vec2(q.x | (q.y << 8u) | (q.z << 16u) | (q.w << 24u), (scales.x >> 16u) | scales.y);
}
{% endif %}

const TEAM = {{ team }}u;
const HEAD_DIM = {{ head_dim }}u;
{% set per_thread = (head_dim + 2 * team - 1) // (2 * team) %}

{% for transform in transforms %}
{% set l = loop.index0 %}
{% set unrotated = ("tail_" if transform.tail else "weighted_") ~ l %}
fn weighted_{{ l }}(head: u32, i: u32) -> f32 {
    return {{ transform.input }}[head * {{ transform.len }}u + i]{% if transform.norm %} * {{ transform.norm.weight }}[i]{% endif %};
}

{% if transform.tail %}
fn tail_{{ l }}(head: u32, i: u32) -> f32 {
    return {{ transform.tail }}[head * {{ head_dim - transform.len }}u + i];
}
{% endif %}

fn rotated_{{ l }}(row: u32, head: u32, i: u32) -> f32 {
    let x = {{ unrotated }}(head, i);
    {% if transform.rope %}
    const PAIRS = {{ transform.rope.pairs }}u;
    if i >= 2u * PAIRS { return x; }
    {% if transform.rope.interleaved %}
    let pair = i / 2u;
    let partner = i ^ 1u;
    {% else %}
    let pair = i % PAIRS;
    let partner = (i + PAIRS) % (2u * PAIRS);
    {% endif %}
    let cosine = {{ transform.rope.rotations }}[2u * PAIRS * row + pair];
    let sine = {{ transform.rope.rotations }}[2u * PAIRS * row + PAIRS + pair];
    return fma(x, cosine, {{ unrotated }}(head, partner) * select(sine, -sine, i < partner));
    {% else %}
    return x;
    {% endif %}
}

// Returns an element of the result. `factor` is that of the norm.
fn element_{{ l }}(row: u32, head: u32, i: u32, factor: f32) -> f32 {
    {% if transform.tail %}
    if i < {{ transform.len }}u { return factor * weighted_{{ l }}(head, i); }
    return rotated_{{ l }}(row, head, i - {{ transform.len }}u);
    {% else %}
    return factor * rotated_{{ l }}(row, head, i);
    {% endif %}
}

fn transform_{{ l }}(row: u32, block: u32, thread: u32) {
    const LEN = {{ transform.len }}u;
    const HEADS = {{ transform.heads }}u;
    let wanted = block * (THREADS / TEAM) + thread / TEAM;
    let head = row * HEADS + min(wanted, HEADS - 1u);
    let slot = {{ transform.slots ~ "[row]" if transform.slots else "row" }};
    var factor = 1.0;
    {% if transform.norm %}
    var squares = 0.0;
    for (var step = 0u; step < {{ 2 * per_thread }}u; step++) {
        let i = step * TEAM + thread % TEAM;
        let x = select(0.0, {{ transform.input }}[head * LEN + min(i, LEN - 1u)], i < LEN);
        squares = fma(x, x, squares);
    }
    factor = inverseSqrt(fma(head_sum(squares, thread), 1.0 / f32(LEN), {{ transform.norm.eps }}));
    {% endif %}
    let is_stored = wanted < HEADS{% if transform.slots %} && slot < {{ transform.entries }}u{% endif %};
    {% if transform.int8 %}
    for (var first = 0u; first < HEAD_DIM; first += 4u * TEAM) {
        let i = first + 4u * (thread % TEAM);
        let four = vec4({% for j in range(4) %}element_{{ l }}(row, head, min(i, HEAD_DIM - 4u) + {{ j }}u, factor), {% endfor %});
        let words = round_to_int8(four, thread);
        let at = ((slot * HEADS + wanted) * (HEAD_DIM / 32u) + i / 32u) * 9u;
        if is_stored && i < HEAD_DIM {
            {{ transform.output }}[at + thread % 8u] = words.x;
            if thread % 8u == 0u { {{ transform.output }}[at + 8u] = words.y; }
        }
    }
    {% else %}
    for (var step = 0u; step < {{ per_thread }}u; step++) {
        let i = 2u * (step * TEAM + thread % TEAM);
        let two = vec2(element_{{ l }}(row, head, min(i, HEAD_DIM - 1u), factor), element_{{ l }}(row, head, min(i + 1u, HEAD_DIM - 1u), factor));
        if !is_stored || i >= HEAD_DIM { continue; }
        let at = (slot * HEADS + wanted) * HEAD_DIM + i;
        {% if transform.half %}
        {{ transform.output }}[at / 2u] = pack2x16float(two);
        {% else %}
        {{ transform.output }}[at] = two.x;
        if i + 1u < HEAD_DIM { {{ transform.output }}[at + 1u] = two.y; }
        {% endif %}
    }
    {% endif %}
}
{% endfor %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_index(id) / {{ blocks }}u;
    let block = workgroup_index(id) % {{ blocks }}u;
    if row >= {{ rows }} { return; }
    {% for transform in transforms %}
    {{ "else " if not loop.first }}if block < {{ transform.first_block + transform.blocks }}u {
        transform_{{ loop.index0 }}(row, block - {{ transform.first_block }}u, thread);
    }
    {% endfor %}
}
