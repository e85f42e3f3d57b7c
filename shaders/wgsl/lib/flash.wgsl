{# The parts of flash attention that flash.wgsl and flash_blocks.wgsl share.

   A workgroup meets the keys BLOCK at a time. It stages a block of keys and their values, multiplies
   the queries with the keys, takes a running softmax, and adds the weighted values to its sums.

   Matrices have no access to their elements, so scores pass through workgroup memory, and rescaling
   the sums is expensive. So a query's reference score moves only when a new one is 2^8 times
   heavier, which f16 weights can hold, and which soon stops happening.

   A kernel declares `staged`, `scores` and `weights` in workgroup memory. Its `main` has `thread`,
   and for each `d` in `depths`, the matrices `q_d`, `remainder_d` and `sums_d`. #}
{% from "lib/macros.wgsl" import team_reduce, f16_gain %}
{% from "lib/int8.wgsl" import int8_reader, int8_quad %}
{% set key_fragments = range(block // matrix_size) %}
{% set quads = matrix_size // 4 %}
{# The loads that each thread makes of a block, of eight elements each. #}
{% set loads = range((block * head_dim // 8 + threads - 1) // threads) %}
{% set stored = "vec3<u32>" if int8 else "vec4<u32>" %}

{# Declares the types and constants. `lanes` threads share the softmax of one query. #}
{% macro declare_constants(lanes) %}
{{ team_reduce("row_max", "max", "f32", lanes, subgroup) }}
{{ team_reduce("row_sum", "sum", "f32", lanes, subgroup) }}
{{ f16_gain() }}

alias Left = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, A>;
alias Right = coop_mat{{ matrix_size }}x{{ matrix_size }}<f16, B>;
alias Sums = coop_mat{{ matrix_size }}x{{ matrix_size }}<f32, C>;

const SIZE = {{ matrix_size }}u;
const BLOCK = {{ block }}u;
// How many threads share a query's softmax.
const LANES = {{ lanes }}u;
// Row lengths in quads, padded to avoid bank conflicts.
const PITCH = HEAD_DIM / 4u + 2u;
const SCORE_PITCH = BLOCK / 4u + 1u;
const WEIGHT_PITCH = BLOCK / 4u + 2u;
{% endmacro %}

{# Declares `rescale_at` and the staging functions. `caller` stores the WGSL value that it is given,
   which is what f16 leaves out of one quad of a query. Without those remainders, scores of 10 or
   more would be off by enough to show in the weights. #}
{% macro declare_staging() %}
// The last step at which some query asked for a rescale. It fills 16 bytes because matrix loads need
// that alignment, and NVIDIA's driver packs workgroup variables without regard to it.
var<workgroup> rescale_at: array<atomic<u32>, 4>;

{% if int8 %}
{{ int8_reader("stored_key", k) }}
{{ int8_reader("stored_value", v) }}
{{ int8_quad() }}
{% endif %}
// Stages the `i`th eight elements of a block of keys or values as f16.
fn stage_octet(first_row: u32, i: u32, words: {{ stored }}) {
    {% if (block * head_dim // 8) % threads != 0 %}
    if i >= BLOCK * HEAD_DIM / 8u { return; }
    {% endif %}
    let at = (first_row + i / (HEAD_DIM / 8u)) * PITCH + i % (HEAD_DIM / 8u) * 2u;
    {% if int8 %}
    staged[at] = vec4<f16>(int8_quad(words.x, words.z));
    staged[at + 1u] = vec4<f16>(int8_quad(words.y, words.z));
    {% else %}
    staged[at] = vec4<f16>(vec4(unpack2x16float(words.x), unpack2x16float(words.y)));
    staged[at + 1u] = vec4<f16>(vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
    {% endif %}
}

// Stages a query, and returns the factor that turns its dot products into scores.
fn stage_query(head: u32, thread: u32) -> f32 {
    var largest = vec4<f32>();
    for (var quad = thread % LANES; quad < HEAD_DIM / 4u; quad += LANES) {
        largest = max(largest, abs({{ q }}[head * (HEAD_DIM / 4u) + quad]));
    }
    let gain = f16_gain(row_max(max(max(largest.x, largest.y), max(largest.z, largest.w)), thread));
    for (var quad = thread % LANES; quad < HEAD_DIM / 4u; quad += LANES) {
        let whole = gain * {{ q }}[head * (HEAD_DIM / 4u) + quad];
        // It is cut by a mask, since a compiler may drop a conversion to f16 and back.
        let leading = bitcast<vec4<f32>>(bitcast<vec4<u32>>(whole) & vec4(0xffffe000u));
        staged[thread / LANES * PITCH + quad] = vec4<f16>(leading);
{{ caller("vec4<f16>(whole - leading)") }}
    }
    return {{ scale }} * LOG2_E / gain;
}
{% endmacro %}

{# Declares the registers in which a block waits, as the KV cache has it, until it is staged. #}
{% macro declare_registers() %}
    {% for i in loads %}
    var key_{{ i }}: {{ stored }};
    var value_{{ i }}: {{ stored }};
    {% endfor %}
{% endmacro %}

{# Fills the `i`th of those registers from octet `at` of the KV cache. #}
{% macro load_octets(i, at) %}
    key_{{ i }} = {{ "stored_key(" ~ at ~ ")" if int8 else k ~ "[" ~ at ~ "]" }};
    value_{{ i }} = {{ "stored_value(" ~ at ~ ")" if int8 else v ~ "[" ~ at ~ "]" }};
{% endmacro %}

{# Moves the block from the registers to `staged`. #}
{% macro stage_block() %}
        workgroupBarrier();
        {% for i in loads %}
        stage_octet(0u, thread + {{ i * threads }}u, key_{{ i }});
        stage_octet(BLOCK, thread + {{ i * threads }}u, value_{{ i }});
        {% endfor %}
        workgroupBarrier();
{% endmacro %}

{# Multiplies the queries with the staged keys, into `scores` from row `score_row` on. `offset` is
   the team's first quad of a head, followed by a plus sign. A `caller` loads `remainder_d`. #}
{% macro multiply_keys(depths, score_row, offset="") %}
        {% for j in key_fragments %}
        var dots_{{ j }} = Sums();
        {% endfor %}
        {% for d in depths %}
{{ caller(d) if caller }}
        {% for j in key_fragments %}
        let k_{{ d }}_{{ j }} = coopLoad<Right>(&staged[{{ j * matrix_size }}u * PITCH + {{ offset }}{{ d * quads }}u], PITCH);
        dots_{{ j }} = coopMultiplyAdd(q_{{ d }}, k_{{ d }}_{{ j }}, dots_{{ j }});
        {% endfor %}
        {% for j in key_fragments %}
        dots_{{ j }} = coopMultiplyAdd(remainder_{{ d }}, k_{{ d }}_{{ j }}, dots_{{ j }});
        {% endfor %}
        {% endfor %}
        {% for j in key_fragments %}
        coopStoreT(dots_{{ j }}, &scores[{{ score_row }} * SCORE_PITCH + {{ j * quads }}u], SCORE_PITCH);
        {% endfor %}
        workgroupBarrier();
{% endmacro %}

{# Raises `reference` if the highest of `top` is far above it, and declares the `decay` of what was
   summed so far. If the sums are not empty, which `has_sums` says, it asks for a rescale at `step`. #}
{% macro update_reference(top, has_sums, step) %}
        let highest = row_max(max(max({{ top }}.x, {{ top }}.y), max({{ top }}.z, {{ top }}.w)), thread);
        var decay = 1.0;
        if highest > reference + 8.0 {
            if {{ has_sums }} { atomicStore(&rescale_at[0], {{ step }}); }
            decay = exp2(reference - highest);
            reference = highest;
        }
{% endmacro %}

{# Adds the staged values, times `weights`, to the sums. `weight_offset` is the team's first quad of
   the weights and `offset` its first quad of a head, each followed by a plus sign. #}
{% macro multiply_values(depths, weight_offset="", offset="") %}
        {% for j in key_fragments %}
        let p_{{ j }} = coopLoadT<Left>(&weights[{{ weight_offset }}{{ j * quads }}u], WEIGHT_PITCH);
        {% for d in depths %}
        sums_{{ d }} = coopMultiplyAdd(p_{{ j }}, coopLoadT<Right>(&staged[(BLOCK + {{ j * matrix_size }}u) * PITCH + {{ offset }}{{ d * quads }}u], PITCH), sums_{{ d }});
        {% endfor %}
        {% endfor %}
{% endmacro %}

{# Passes the sums through `scores`, from row `score_row` on and BLOCK columns at a time. For each
   such part, `caller` gets its first quad and its number of quads. With `reload`, what it changes
   goes back into the sums. #}
{% macro visit_sums(depths, score_row, reload) %}
    {% for fragments in depths | batch(block // matrix_size) %}
    {% for d in fragments %}
    coopStoreT(sums_{{ d }}, &scores[{{ score_row }} * SCORE_PITCH + {{ loop.index0 * quads }}u], SCORE_PITCH);
    {% endfor %}
    workgroupBarrier();
{{ caller(fragments[0] * quads, fragments | length * quads) }}
    workgroupBarrier();
    {% if reload %}
    {% for d in fragments %}
    sums_{{ d }} = coopLoadT<Sums>(&scores[{{ score_row }} * SCORE_PITCH + {{ loop.index0 * quads }}u], SCORE_PITCH);
    {% endfor %}
    workgroupBarrier();
    {% endif %}
    {% endfor %}
{% endmacro %}
