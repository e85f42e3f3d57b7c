{# Attention for many rows without matrix units, in f32. lib/flash.wgsl explains the tiles.

   A team of LANES threads has OWN of the queries. Each of its threads keeps in registers their
   scores for a few keys of the block, and their sums for a few quads of the values. Both products
   go in short steps, DEPTH elements of the queries and keys and then STEP_KEYS values at a time,
   so workgroup memory does not grow with the head. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/header.wgsl" %}
{% include "lib/flash.wgsl" %}
{{ team_reduce("team_max", "max", "vec4<f32>", lanes, subgroup) }}
{{ team_reduce("team_sum", "sum", "vec4<f32>", lanes, subgroup) }}
{# A thread's quads of queries, its keys, and its quads of a value. #}
{% set qs, ks, vs = range(own_queries // 4), range(block // lanes), range((value_dim // 4 + lanes - 1) // lanes) %}
{% set query_loads = range((queries * depth // 4 + threads - 1) // threads) %}
{% set key_loads = range((block * depth // 8 + threads - 1) // threads) %}
{% set value_loads = range((step_keys * value_dim // 8 + threads - 1) // threads) %}

const LANES = {{ lanes }}u;
const OWN = {{ own_queries }}u;
const DEPTH = {{ depth }}u;
const STEP_KEYS = {{ step_keys }}u;
const VALUE_OCTETS = VALUE_DIM / 8u;
// Row lengths in quads. They are odd, which avoids bank conflicts.
const PITCH = DEPTH / 4u + 1u;
const WEIGHT_PITCH = (QUERIES / 4u) | 1u;

// A step's queries and then its keys, or else its values. A value has the first quad of each octet
// and then the second.
var<workgroup> staged: array<vec4<f32>, max((QUERIES + BLOCK) * PITCH, STEP_KEYS * 2u * VALUE_OCTETS)>;
// For LANES keys, the weight that each query gives them.
var<workgroup> weights: array<vec4<f32>, LANES * WEIGHT_PITCH>;
var<workgroup> cached_heads: array<u32, BLOCK>;

// Adds the dot products of four queries' quads with a key's.
fn add_dots(sums: vec4<f32>, q: array<vec4<f32>, 4>, key: vec4<f32>) -> vec4<f32> {
    var added = sums;
    {% for c in "xyzw" %}
    added = fma(vec4(q[0].{{ c }}, q[1].{{ c }}, q[2].{{ c }}, q[3].{{ c }}), vec4(key.{{ c }}), added);
    {% endfor %}
    return added;
}

{# The thread's `i`th of `count` items, which is the last if there are too few. #}
{% macro item(i, count) %}{{ "(thread + " ~ i * threads ~ "u)" if (i + 1) * threads <= count else "min(thread + " ~ i * threads ~ "u, " ~ (count - 1) ~ "u)" }}{% endmacro %}
{% macro if_has_item(i, count) %}{{ "" if (i + 1) * threads <= count else "if thread + " ~ i * threads ~ "u < " ~ count ~ "u " }}{% endmacro %}

{% macro load_keys(first) %}
    {% for i in query_loads %}
    {% set at = item(i, queries * depth // 4) %}
    query_{{ i }} = {{ q }}[head_of(tile, {{ at }} / (DEPTH / 4u)) * (HEAD_DIM / 4u) + ({{ first }}) / 4u + {{ at }} % (DEPTH / 4u)];
    {% endfor %}
    {% for i in key_loads %}
    {% set at = item(i, block * depth // 8) %}
    key_{{ i }} = stored_key(cached_heads[{{ at }} / (DEPTH / 8u)], ({{ first }}) / 8u + {{ at }} % (DEPTH / 8u));
    {% endfor %}
{% endmacro %}

{% macro load_values(first) %}
    {% for i in value_loads %}
    {% set at = item(i, step_keys * value_dim // 8) %}
    value_{{ i }} = stored_value(cached_heads[{{ first }} + {{ at }} / VALUE_OCTETS], {{ at }} % VALUE_OCTETS);
    {% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if workgroup_index(id) >= tile_count() * KV_HEADS * SPLITS { return; }
    let tile = tile_at(workgroup_index(id));
    let own = thread / LANES * OWN;
    let lane = thread % LANES;
    if !stage_places(tile, thread) { return; }
    {% for i in qs %}
    var highest_{{ i }} = vec4(LOWEST);
    var total_{{ i }} = vec4<f32>();
    {% for c in "xyzw" %}
    {% for n in vs %}
    var sums_{{ i }}{{ c }}_{{ n }} = vec4<f32>();
    {% endfor %}
    {% endfor %}
    {% endfor %}

    for (var row = 0u; row < TILE_ROWS;) {
        let run = run_from(row);
        row = run.next_row;
        for (var block = run.start + tile.split * BLOCK; block < run.end; block += SPLITS * BLOCK) {
            for (var key = thread; key < BLOCK; key += THREADS) {
                cached_heads[key] = cached_head(tile, run, block + key);
            }
            workgroupBarrier();
            {% for i in query_loads %}
            var query_{{ i }}: vec4<f32>;
            {% endfor %}
            {% for i in key_loads %}
            var key_{{ i }}: Stored;
            {% endfor %}
            {% for i in qs %}
            {% for j in ks %}
            var scores_{{ i }}_{{ j }} = vec4<f32>();
            {% endfor %}
            {% endfor %}
{{ load_keys("0u") }}
            for (var first = 0u; first < HEAD_DIM; first += DEPTH) {
                {% for i in query_loads %}
                {{ if_has_item(i, queries * depth // 4) }}{
                    let at = thread + {{ i * threads }}u;
                    staged[at / (DEPTH / 4u) * PITCH + at % (DEPTH / 4u)] = query_{{ i }}.xyzw;
                }
                {% endfor %}
                {% for i in key_loads %}
                {{ if_has_item(i, block * depth // 8) }}{
                    let octet = thread + {{ i * threads }}u;
                    let at = (QUERIES + octet / (DEPTH / 8u)) * PITCH + octet % (DEPTH / 8u) * 2u;
                    staged[at] = first_quad(key_{{ i }});
                    staged[at + 1u] = second_quad(key_{{ i }});
                }
                {% endfor %}
                workgroupBarrier();
                if first + DEPTH < HEAD_DIM {
{{ load_keys("first + DEPTH") }}
                }
                for (var quad = 0u; quad < DEPTH / 4u; quad++) {
                    {% for i in qs %}
                    let q_{{ i }} = array({% for c in range(4) %}staged[(own + {{ 4 * i + c }}u) * PITCH + quad], {% endfor %});
                    {% endfor %}
                    {% for j in ks %}
                    let k_{{ j }} = staged[(QUERIES + lane + {{ j * lanes }}u) * PITCH + quad];
                    {% for i in qs %}
                    scores_{{ i }}_{{ j }} = add_dots(scores_{{ i }}_{{ j }}, q_{{ i }}, k_{{ j }});
                    {% endfor %}
                    {% endfor %}
                }
                workgroupBarrier();
            }

            {% for i in value_loads %}
            var value_{{ i }}: Stored;
            {% endfor %}
{{ load_values("0u") }}
            {% for i in qs %}
            {
                {% for c in range(4) %}
                let visible_{{ c }} = visible_keys(tile, run, own + {{ 4 * i + c }}u);
                {% endfor %}
                let offsets = block + lane - vec4({% for c in range(4) %}visible_{{ c }}.x, {% endfor %});
                let counts = vec4({% for c in range(4) %}visible_{{ c }}.y, {% endfor %});
                var top = highest_{{ i }};
                {% for j in ks %}
                scores_{{ i }}_{{ j }} = select(vec4(LOWEST), scores_of(scores_{{ i }}_{{ j }}), offsets + {{ j * lanes }}u < counts);
                top = max(top, scores_{{ i }}_{{ j }});
                {% endfor %}
                top = team_max(top, thread);
                let decay = exp2(highest_{{ i }} - top);
                highest_{{ i }} = top;
                total_{{ i }} *= decay;
                // A query that has seen no key yet must give masked scores no weight.
                let shift = max(top, vec4(0.5 * LOWEST));
                {% for j in ks %}
                scores_{{ i }}_{{ j }} = exp2(scores_{{ i }}_{{ j }} - shift);
                total_{{ i }} += scores_{{ i }}_{{ j }};
                {% endfor %}
                {% for c in "xyzw" %}
                {% for n in vs %}
                sums_{{ i }}{{ c }}_{{ n }} *= decay.{{ c }};
                {% endfor %}
                {% endfor %}
            }
            {% endfor %}

            let count = min(BLOCK, run.end - block);
            for (var first = 0u; first < count; first += STEP_KEYS) {
                {% for j in ks %}
                if first == {{ j * lanes }}u {
                    {% for i in qs %}
                    weights[lane * WEIGHT_PITCH + own / 4u + {{ i }}u] = scores_{{ i }}_{{ j }};
                    {% endfor %}
                }
                {% endfor %}
                {% for i in value_loads %}
                {{ if_has_item(i, step_keys * value_dim // 8) }}{
                    let octet = thread + {{ i * threads }}u;
                    let at = octet + octet / VALUE_OCTETS * VALUE_OCTETS;
                    staged[at] = first_quad(value_{{ i }});
                    staged[at + VALUE_OCTETS] = second_quad(value_{{ i }});
                }
                {% endfor %}
                workgroupBarrier();
                if first + STEP_KEYS < count {
{{ load_values("first + STEP_KEYS") }}
                }
                {% set unroll = [step_keys, own_queries // 2] | min %}
                for (var key = 0u; key < STEP_KEYS; key += {{ unroll }}u) {
                    {% for u in range(unroll) %}
                    {% for n in vs %}
                    let v_{{ u }}_{{ n }} = staged[(key + {{ u }}u) * 2u * VALUE_OCTETS + min(lane + {{ n * lanes }}u, 2u * VALUE_OCTETS - 1u)];
                    {% endfor %}
                    {% for i in qs %}
                    let p_{{ u }}_{{ i }} = weights[(first % LANES + key + {{ u }}u) * WEIGHT_PITCH + own / 4u + {{ i }}u];
                    {% for c in "xyzw" %}
                    {% for n in vs %}
                    sums_{{ i }}{{ c }}_{{ n }} = fma(vec4(p_{{ u }}_{{ i }}.{{ c }}), v_{{ u }}_{{ n }}, sums_{{ i }}{{ c }}_{{ n }});
                    {% endfor %}
                    {% endfor %}
                    {% endfor %}
                    {% endfor %}
                }
                workgroupBarrier();
            }
        }
    }

    {% for i in qs %}
    let totals_{{ i }} = team_sum(total_{{ i }}, thread);
    {% for c in "xyzw" %}
    {
        let query = own + {{ 4 * i + loop.index0 }}u;
        let factor = finish_softmax(tile, query, lane == 0u, highest_{{ i }}.{{ c }}, totals_{{ i }}.{{ c }});
        {% for n in vs %}
        let at_{{ n }} = lane + {{ n * lanes }}u;
        if at_{{ n }} < 2u * VALUE_OCTETS {
            store_result(tile, query, at_{{ n }} % VALUE_OCTETS * 2u + at_{{ n }} / VALUE_OCTETS, factor, sums_{{ i }}{{ c }}_{{ n }});
        }
        {% endfor %}
    }
    {% endfor %}
    {% endfor %}
}
