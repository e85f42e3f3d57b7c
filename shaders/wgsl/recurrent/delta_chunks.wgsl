{# The gated delta rule for many rows, a chunk of CHUNK rows at a time.

   A team of CHUNK threads keeps a few columns of a head's matrix in registers, each thread some of
   its lines. The team multiplies all of a chunk's keys and queries with the matrix at once, which
   leaves each thread the products of one row. The table from delta_overlaps.wgsl then gives a
   triangular system for what the rows add, which the team solves by forward substitution.

   A row that starts from a slot, or stores into one, cuts its chunk into parts. #}
{% include "lib/header.wgsl" %}
{% include "lib/delta.wgsl" %}
{% set js = range((key_len // 4 + chunk - 1) // chunk) %}
{% set loads = range((2 * chunk * (js | length) * chunk + threads - 1) // threads) %}

alias Columns = vec{{ columns }}<f32>;

const SLOTS = {{ slots }}u;
// How many `Columns` a quad and a value have.
const PER_QUAD = {{ 4 // columns }}u;
const PER_VALUE = PER_QUAD * VALUE_QUADS;
const TEAMS = THREADS / CHUNK;
const PARTS = (PER_VALUE + TEAMS - 1u) / TEAMS;
const PITCH = {{ js | length }}u * CHUNK;

// The chunk's queries and then its keys, with zeros past their end.
var<workgroup> staged: array<vec4<f32>, {{ loads | length }}u * THREADS>;
var<workgroup> overlaps: array<vec4<f32>, CHUNK * CHUNK>;

// Returns the `i`th quad of `staged`, for the chunk that starts at row `first`.
fn staged_quad(first: u32, key_head: u32, i: u32) -> vec4<f32> {
    let row = min(first + i / PITCH % CHUNK, {{ rows }} - 1u);
    let start = select(query_start(row, key_head), key_start(row, key_head), i >= CHUNK * PITCH);
    let quad = {{ qkv }}[start + min(i % PITCH, KEY_QUADS - 1u)];
    return {{ "quad" if key_len % (4 * chunk) == 0 else "select(vec4<f32>(), quad, i % PITCH < KEY_QUADS)" }};
}

{% macro load_chunk(first) %}
    {
        let ahead = min({{ first }} + lane, {{ rows }} - 1u);
        {% for i in loads %}
        next_quad_{{ i }} = staged_quad({{ first }}, key_head_of(head), thread + {{ i * threads }}u);
        {% endfor %}
        next_overlap = {{ table }}[(ahead / CHUNK * HEADS + head) * CHUNK * CHUNK + thread % (CHUNK * CHUNK)];
        next_value = {{ values }}[(ahead * ROW_QUADS + FIRST_VALUE) * PER_QUAD + head * PER_VALUE + min(column, PER_VALUE - 1u)];
        next_beta = {{ beta }}[ahead * HEADS + head];
        next_place = vec2({{ starts }}[ahead], {{ ends }}[ahead]);
    }
{% endmacro %}

{# Runs `caller` on each of the thread's lines of the matrix, with its place in a slot. #}
{% macro for_each_line(slot) %}
    let first_line = ({{ slot }} * HEADS + head) * KEY_QUADS + lane;
    {% for j in js %}
    if lane + {{ j * chunk }}u < KEY_QUADS {
        {% for c in "xyzw" %}
        {{ caller("m_" ~ j ~ c, "(4u * (first_line + " ~ j * chunk ~ "u) + " ~ loop.index0 ~ "u) * PER_VALUE + column") }}
        {% endfor %}
    }
    {% endfor %}
{% endmacro %}

{# Declares `NAME_0`, the product of the matrix with the staged row `first + lane`. Each thread takes
   the rows in an order of its own, so that what it keeps and what it hands on are always in the
   same registers. #}
{% macro multiply(name, first) %}
    {% for i in [0, 4, 2, 6, 1, 5, 3, 7] %}
    var {{ name }}_{{ i }} = Columns();
    {% for j in js %}
    {
        let quad = staged[({{ first }} + (lane ^ {{ i }}u)) * PITCH + lane + {{ j * chunk }}u];
        {% for c in "xyzw" %}
        {{ name }}_{{ i }} = fma(Columns(quad.{{ c }}), m_{{ j }}{{ c }}, {{ name }}_{{ i }});
        {% endfor %}
    }
    {% endfor %}
    {% for distance in [4, 2, 1] if i >= 8 - distance %}
    {{ name }}_{{ i % distance }} += subgroupShuffleXor({{ name }}_{{ i % distance + distance }}, {{ distance }}u);
    {% endfor %}
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_invocation_id) invocation: u32,
) {
    let head = workgroup_index(id) / PARTS;
    if head >= HEADS { return; }
    let lane = thread % CHUNK;
    let first_lane = invocation - lane;
    let column = workgroup_index(id) % PARTS * TEAMS + thread / CHUNK;
    let is_real = column < PER_VALUE;
    {% for j in js %}
    {% for c in "xyzw" %}
    var m_{{ j }}{{ c }} = Columns();
    {% endfor %}
    {% endfor %}
    {% for i in loads %}
    var next_quad_{{ i }}: vec4<f32>;
    {% endfor %}
    var next_overlap: vec4<f32>;
    var next_value: Columns;
    var next_beta: f32;
    var next_place: vec2<u32>;
{{ load_chunk("0u") }}

    for (var first = 0u; first < {{ rows }}; first += CHUNK) {
        workgroupBarrier();
        {% for i in loads %}
        staged[thread + {{ i * threads }}u] = next_quad_{{ i }};
        {% endfor %}
        if thread < CHUNK * CHUNK { overlaps[thread] = next_overlap; }
        let value = next_value;
        let beta = next_beta;
        let place = next_place;
        workgroupBarrier();
{{ load_chunk("first + CHUNK") }}

        // Bit `i` is set if a part ends before row `i`.
        let count = min(CHUNK, {{ rows }} - first);
        var cuts = (1u << count) | ((u32(place.x != PADDING) | (u32(place.y < SLOTS) << 1u)) << lane);
        {% for distance in [1, 2, 4] %}
        cuts |= subgroupShuffleXor(cuts, {{ distance }}u);
        {% endfor %}
        for (var start = 0u; start < count;) {
            let last = start + countTrailingZeros(cuts >> (start + 1u));
            let from_slot = subgroupShuffle(place.x, first_lane + start);
            let to_slot = subgroupShuffle(place.y, first_lane + last);
            if from_slot != PADDING {
                {% for j in js %}
                {% for c in "xyzw" %}
                m_{{ j }}{{ c }} = Columns();
                {% endfor %}
                {% endfor %}
                if from_slot < SLOTS && is_real {
                    {% call(line, index) for_each_line("from_slot") %}{{ line }} = {{ state }}[{{ index }}];{% endcall %}
                }
            }
{{ multiply("recalled", "CHUNK") }}
{{ multiply("answer", "0u") }}
            let diagonal = overlaps[lane * CHUNK + lane];
            let remains = overlaps[start * CHUNK + lane].w;
            var change = beta * fma(Columns(-remains * diagonal.z), recalled_0, value);
            var result = remains * diagonal.x * answer_0;
            let remains_at_last = overlaps[start * CHUNK + last].w;
            {% for j in js %}
            {% for c in "xyzw" %}
            m_{{ j }}{{ c }} *= remains_at_last;
            {% endfor %}
            {% endfor %}

            var solved = subgroupShuffle(change, first_lane + start);
            for (var row = start; row <= last; row++) {
                let overlap = overlaps[row * CHUNK + lane];
                let added = overlaps[row * CHUNK + last].z * solved;
                // A later row may be padding and hold NaN, which must not reach the earlier ones.
                result = select(result, fma(Columns(overlap.y), solved, result), lane >= row);
                change = fma(Columns(-overlap.x), solved, change);
                solved = subgroupShuffle(change, first_lane + (row + 1u) % CHUNK);
                {% for j in js %}
                let key_{{ j }} = staged[(CHUNK + row) * PITCH + lane + {{ j * chunk }}u];
                {% for c in "xyzw" %}
                m_{{ j }}{{ c }} = fma(Columns(key_{{ j }}.{{ c }}), added, m_{{ j }}{{ c }});
                {% endfor %}
                {% endfor %}
            }
            if is_real && lane >= start && lane <= last {
                {{ output }}[((first + lane) * HEADS + head) * PER_VALUE + column] = result;
            }
            if to_slot < SLOTS && is_real {
                {% call(line, index) for_each_line("to_slot") %}{{ state }}[{{ index }}] = {{ line }};{% endcall %}
            }
            start = last + 1u;
        }
    }
}
