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
{# The rows that are unrolled together. Four columns mean few threads, which need more independent
   work each, and have the registers for it. #}
{% set batch = range(chunk if columns == 4 else 1) %}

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
    let first_line = 4u * (({{ slot }} * HEADS + head) * KEY_QUADS + lane) * PER_VALUE + column;
    {% for j in js %}
    {{ "if lane + " ~ j * chunk ~ "u < KEY_QUADS " if 4 * (j + 1) * chunk > key_len }}{
        {% for c in "xyzw" %}
        {{ caller("m_" ~ j ~ c, "first_line + " ~ (4 * j * chunk + loop.index0) ~ "u * PER_VALUE") }}
        {% endfor %}
    }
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
        staged[thread + {{ i * threads }}u] = next_quad_{{ i }}.xyzw;
        {% endfor %}
        if thread < CHUNK * CHUNK { overlaps[thread] = next_overlap.xyzw; }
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
            // Each thread multiplies its lines with a partner's row, and gets its own row's from that partner.
            var recalled = Columns();
            var answer = Columns();
            // There are always more rows than CHUNK. Intel's compiler would unroll a constant count, and spill.
            for (var partner = 0u; partner < {{ "CHUNK" if batch | length == chunk else "min(CHUNK, " ~ rows ~ ")" }}; partner += {{ batch | length }}u) {
                {% for name, first in [["recalled", "CHUNK"], ["answer", "0u"]] %}
                {% for i in batch %}
                var {{ name }}_{{ i }} = Columns();
                {% endfor %}
                {% for j in js %}
                {
                    {% for i in batch %}
                    let quad_{{ i }} = staged[({{ first }} + (lane ^ (partner + {{ i }}u))) * PITCH + lane + {{ j * chunk }}u];
                    {% endfor %}
                    {% for c in "xyzw" %}
                    {% for i in batch %}
                    {{ name }}_{{ i }} = fma(Columns(quad_{{ i }}.{{ c }}), m_{{ j }}{{ c }}, {{ name }}_{{ i }});
                    {% endfor %}
                    {% endfor %}
                }
                {% endfor %}
                {% endfor %}
                {% for i in batch %}
                recalled += subgroupShuffleXor(recalled_{{ i }}, partner + {{ i }}u);
                answer += subgroupShuffleXor(answer_{{ i }}, partner + {{ i }}u);
                {% endfor %}
            }
            let diagonal = overlaps[lane * CHUNK + lane];
            let remains = overlaps[start * CHUNK + lane].w;
            var change = beta * fma(Columns(-remains * diagonal.z), recalled, value);
            var result = remains * diagonal.x * answer;
            let remains_at_last = overlaps[start * CHUNK + last].w;
            {% for j in js %}
            {% for c in "xyzw" %}
            m_{{ j }}{{ c }} *= remains_at_last;
            {% endfor %}
            {% endfor %}

            for (var row = start; row <= last; row += {{ batch | length }}u) {
                // Rows past the part may be padding and hold NaN, so its last row stands in for them.
                {% for i in batch %}
                let row_{{ i }} = min(row + {{ i }}u, last);
                let overlap_{{ i }} = overlaps[row_{{ i }} * CHUNK + lane].xy;
                let weight_{{ i }} = overlaps[row_{{ i }} * CHUNK + last].z;
                {% endfor %}
                {% for i in batch %}
                let solved_{{ i }} = select(Columns(), subgroupShuffle(change, first_lane + row_{{ i }}), row + {{ i }}u <= last);
                result = select(result, fma(Columns(overlap_{{ i }}.y), solved_{{ i }}, result), lane >= row_{{ i }});
                change = fma(Columns(-overlap_{{ i }}.x), solved_{{ i }}, change);
                {% endfor %}
                {% for i in batch %}
                {
                    let added = weight_{{ i }} * solved_{{ i }};
                    {% for j in js %}
                    let key_{{ j }} = staged[(CHUNK + row_{{ i }}) * PITCH + lane + {{ j * chunk }}u];
                    {% endfor %}
                    {% for j in js %}
                    {% for c in "xyzw" %}
                    m_{{ j }}{{ c }} = fma(Columns(key_{{ j }}.{{ c }}), added, m_{{ j }}{{ c }});
                    {% endfor %}
                    {% endfor %}
                }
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
