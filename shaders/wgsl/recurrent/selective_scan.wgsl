{# The selective scan of Mamba-2. Lines of a head's matrix are independent, so a team of threads keeps
   four of them in registers through all rows, and a workgroup has TEAMS teams of one head.

   Rows come in chunks. All of a chunk's loads are in flight together, and the steps from row to row
   then wait only for workgroup memory. #}
{% from "lib/macros.wgsl" import team_reduce %}
{% include "lib/header.wgsl" %}
{{ team_reduce("team_sum", "sum", "vec4<f32>", team, subgroup) }}
{% set js = range(own_quads) %}
{% set bc_loads = range((chunk * own_quads * team + threads - 1) // threads) %}
{% set x_loads = range((chunk + team - 1) // team) %}

const PADDING = 0xffffffffu;
const SLOTS = {{ slots }}u;
const HEADS = {{ heads }}u;
const GROUPS = {{ groups }}u;
const HEAD_QUADS = {{ head_dim // 4 }}u;
const STATE_QUADS = {{ state_size // 4 }}u;
const ROW_QUADS = HEADS * HEAD_QUADS + 2u * GROUPS * STATE_QUADS;
const TEAM = {{ team }}u;
const TEAMS = THREADS / TEAM;
const PARTS = (HEAD_QUADS + TEAMS - 1u) / TEAMS;
const CHUNK = {{ chunk }}u;
const PITCH = {{ own_quads }}u * TEAM;

// The chunk's b and c, with zeros past their end.
var<workgroup> staged_b: array<vec4<f32>, CHUNK * PITCH>;
var<workgroup> staged_c: array<vec4<f32>, CHUNK * PITCH>;
var<workgroup> staged_x: array<vec4<f32>, CHUNK * TEAMS>;
// The products of each row's c with each team's lines.
var<workgroup> sums: array<vec4<f32>, CHUNK * TEAMS>;
// Each row's decay and step size.
var<workgroup> factors: array<vec2<f32>, CHUNK>;
// The slot that each row starts from, and the one that it stores into.
var<workgroup> places: array<vec2<u32>, CHUNK>;

{# Runs `caller` on each of the thread's quads of the matrix, with its place in a slot. #}
{% macro for_each_quad(slot) %}
    let first_of_slot = 4u * (({{ slot }} * HEADS + head) * HEAD_QUADS + first_quad + team) * STATE_QUADS + lane;
    {% for j in js %}
    if lane + {{ j * team }}u < STATE_QUADS {
        {% for line in "xyzw" %}
        {{ caller("m_" ~ j ~ line, "first_of_slot + " ~ (loop.index0 * (state_size // 4) + j * team) ~ "u") }}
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
    let is_real = first_quad + team < HEAD_QUADS;
    let first_b = HEADS * HEAD_QUADS + head / (HEADS / GROUPS) * STATE_QUADS;
    // The quad of a row for which the thread loads the inputs and stores the result.
    let own_quad = first_quad + thread % TEAMS;
    let column = head * HEAD_QUADS + min(own_quad, HEAD_QUADS - 1u);
    let rate = {{ ad }}[head];
    let skip = {{ ad }}[HEADS + head];
    {% for j in js %}
    {% for line in "xyzw" %}
    var m_{{ j }}{{ line }} = vec4<f32>();
    {% endfor %}
    {% endfor %}

    for (var first = 0u; first < {{ rows }}; first += CHUNK) {
        let count = min(CHUNK, {{ rows }} - first);
        let row = first + min(thread, count - 1u);
        let step_size = {{ dt }}[row * HEADS + head];
        let slots = vec2({{ starts }}[row], {{ ends }}[row]);
        {% for i in bc_loads %}
        let bc_{{ i }} = thread + {{ i * threads }}u;
        let source_{{ i }} = (first + min(bc_{{ i }} / PITCH, count - 1u)) * ROW_QUADS + first_b + min(bc_{{ i }} % PITCH, STATE_QUADS - 1u);
        let loaded_b_{{ i }} = {{ xbc }}[source_{{ i }}];
        let loaded_c_{{ i }} = {{ xbc }}[source_{{ i }} + GROUPS * STATE_QUADS];
        {% endfor %}
        {% for i in x_loads %}
        let own_{{ i }} = thread + {{ i * threads }}u;
        let row_{{ i }} = first + min(own_{{ i }} / TEAMS, count - 1u);
        let x_{{ i }} = {{ xbc }}[row_{{ i }} * ROW_QUADS + column];
        let factor_{{ i }} = {{ gate }}[row_{{ i }} * HEADS * HEAD_QUADS + column];
        {% endfor %}
        {% for i in bc_loads %}
        if bc_{{ i }} < CHUNK * PITCH {
            staged_b[bc_{{ i }}] = select(vec4<f32>(), loaded_b_{{ i }}, bc_{{ i }} % PITCH < STATE_QUADS);
            staged_c[bc_{{ i }}] = select(vec4<f32>(), loaded_c_{{ i }}, bc_{{ i }} % PITCH < STATE_QUADS);
        }
        {% endfor %}
        {% for i in x_loads %}
        if own_{{ i }} < CHUNK * TEAMS { staged_x[own_{{ i }}] = x_{{ i }}; }
        {% endfor %}
        if thread < count {
            factors[thread] = vec2(exp(rate * step_size), step_size);
            places[thread] = slots;
        }
        workgroupBarrier();

        // A team adds up one row's products during the next row's step, which hides the exchanges.
        var products = vec4<f32>();
        for (var at = 0u; at < count; at++) {
            let place = places[at];
            let factor = factors[at];
            let added = factor.y * staged_x[at * TEAMS + team];
            {% for j in js %}
            let b_{{ j }} = staged_b[at * PITCH + lane + {{ j * team }}u];
            let c_{{ j }} = staged_c[at * PITCH + lane + {{ j * team }}u];
            {% endfor %}
            if place.x != PADDING {
                {% for j in js %}
                {% for line in "xyzw" %}
                m_{{ j }}{{ line }} = vec4<f32>();
                {% endfor %}
                {% endfor %}
                if place.x < SLOTS && is_real {
                    {% call(quad, index) for_each_quad("place.x") %}{{ quad }} = {{ state }}[{{ index }}];{% endcall %}
                }
            }
            let earlier = team_sum(products, thread);
            products = vec4<f32>();
            {% for j in js %}
            {% for line in "xyzw" %}
            m_{{ j }}{{ line }} = fma(vec4(added.{{ line }}), b_{{ j }}, factor.x * m_{{ j }}{{ line }});
            {% endfor %}
            {% for e in "xyzw" %}
            products = fma(vec4(c_{{ j }}.{{ e }}), vec4(m_{{ j }}x.{{ e }}, m_{{ j }}y.{{ e }}, m_{{ j }}z.{{ e }}, m_{{ j }}w.{{ e }}), products);
            {% endfor %}
            {% endfor %}
            if lane == 0u && at > 0u { sums[(at - 1u) * TEAMS + team] = earlier; }
            if place.y < SLOTS && is_real {
                {% call(quad, index) for_each_quad("place.y") %}{{ state }}[{{ index }}] = {{ quad }};{% endcall %}
            }
        }
        let last = team_sum(products, thread);
        if lane == 0u { sums[(count - 1u) * TEAMS + team] = last; }
        workgroupBarrier();

        {% for i in x_loads %}
        if own_{{ i }} < count * TEAMS && own_quad < HEAD_QUADS {
            {{ output }}[row_{{ i }} * HEADS * HEAD_QUADS + column] = fma(vec4(skip), x_{{ i }}, sums[own_{{ i }}]) * factor_{{ i }};
        }
        {% endfor %}
    }
}
