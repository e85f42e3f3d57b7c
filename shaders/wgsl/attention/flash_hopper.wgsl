{# Attention for many rows on Hopper, over an f16 KV cache. A workgroup has 64 rows, and a team for
   each of some heads that share their keys. Queries, scores and sums stay in registers, while
   blocks of 64 keys and their values are copied into a ring of slots. #}
{% from "lib/macros.wgsl" import team_reduce, f16_gain %}
{% include "lib/header.wgsl" %}
{% include "lib/keys.wgsl" %}
{% set depths = range(head_dim // 64) %}
{% with copied = [k, v], staged_blocks = slots * 2 * (head_dim // 64) %}{% include "lib/hopper.wgsl" %}{% endwith %}
{{ team_reduce("row_max", "max", "vec2<f32>", 4, subgroup) }}
{{ team_reduce("row_sum", "sum", "vec2<f32>", 4, subgroup) }}
{{ f16_gain() }}

const TEAMS = THREADS / 128u;
const SLOTS = {{ slots }}u;
// A slot has the keys' blocks, then as many of values.
const VALUES = HEAD_DIM / 64u * BLOCK_QUADS;

// Returns a row's sequence and end.
fn place_of(row: u32) -> vec2<u32> {
    let real = min(row, {{ rows }} - 1u);
    return vec2(sequence_of(real), select(0u, end_of(real), row == real));
}

fn copy_block(sequence: u32, range: vec2<u32>, block: u32, kv_head: u32, thread: u32) {
    if 64u * block < range.y {
        {% for iteration in range(512 // threads) %}
        {
            // Slots outside the range may hold NaN, and 0 * NaN is NaN: read a visible key instead.
            let key = clamp(64u * block + thread / 8u + {{ iteration * threads // 8 }}u, range.x, range.y - 1u);
            let start = (slot_of(sequence, key) * KV_HEADS + kv_head) * (HEAD_DIM / 8u) + thread % 8u;
            let to = block % SLOTS * 2u * VALUES + swizzled(thread) + {{ iteration }}u * THREADS;
            {% for d in depths %}
            native_copy_0(to + {{ d }}u * BLOCK_QUADS, start + {{ 8 * d }}u, true);
            native_copy_1(to + {{ d }}u * BLOCK_QUADS + VALUES, start + {{ 8 * d }}u, true);
            {% endfor %}
        }
        {% endfor %}
    }
    native_commit_copies();
}

// Returns the part of a value that f16 holds. It is cut by a mask, so that the remainder is exact.
fn leading(whole: vec4<f32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(whole) & vec4(0xffffe000u));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tiles = ({{ rows }} + 63u) / 64u;
    if workgroup_index(id) >= tiles * (HEADS / TEAMS) { return; }
    let first_head = workgroup_index(id) % (HEADS / TEAMS) * TEAMS;
    let head = first_head + thread / 128u;
    let kv_head = first_head / (HEADS / KV_HEADS);
    // Late rows see the most keys, so they go first.
    let first_row = (tiles - 1u - workgroup_index(id) / (HEADS / TEAMS)) * 64u;
    let lane = thread % 32u;
    let own = thread % 128u / 32u * 16u + lane / 4u + vec2(0u, 8u);
    let pairs = (min(first_row + own, vec2({{ rows }} - 1u)) * HEADS + head) * (HEAD_DIM / 2u) + lane % 4u;
    let ends = vec2(place_of(first_row + own.x).y, place_of(first_row + own.y).y);
    let starts = vec2(start_of(ends.x), start_of(ends.y));

    var largest = vec4<f32>();
    {% for j in range(head_dim // 8) %}
    let query_{{ j }} = {{ scale }} * vec4({{ q }}[pairs.x + {{ 4 * j }}u], {{ q }}[pairs.y + {{ 4 * j }}u]);
    largest = max(largest, abs(query_{{ j }}));
    {% endfor %}
    let sizes = row_max(max(largest.xz, largest.yw), thread);
    let gain = vec2(f16_gain(sizes.x), f16_gain(sizes.y)).xxyy;
    let factor = LOG2_E / gain;
    // Without the remainders, scores of 10 or more would be off by enough to show in the weights.
    {% for d in depths %}
    var queries_{{ d }}: Left;
    var remainders_{{ d }}: Left;
    var sums_{{ d }}: Sums;
    {% for i in range(4) %}
    {
        let a = gain * query_{{ 8 * d + 2 * i }};
        let b = gain * query_{{ 8 * d + 2 * i + 1 }};
        queries_{{ d }}[{{ i }}] = packed_left(leading(a), leading(b));
        remainders_{{ d }}[{{ i }}] = packed_left(a - leading(a), b - leading(b));
    }
    {% endfor %}
    native_pin_left(&queries_{{ d }});
    native_pin_left(&remainders_{{ d }});
    {% endfor %}
    var scores: Sums;
    var weights: Left;
    var highest = vec2(LOWEST);
    var total = vec2<f32>();

    // A run is rows of one sequence at consecutive positions. Most tiles are a single run.
    for (var next = 0u; next < 64u;) {
        let first = next;
        let run = place_of(first_row + first);
        {% for i in range(2) %}
        let other_{{ i }} = lane + {{ 32 * i }}u;
        let follows_{{ i }} = run.y > 0u && all(place_of(first_row + other_{{ i }}) == run + vec2(0u, other_{{ i }} - first));
        {% endfor %}
        next = subgroupMin(min(
            select(64u, other_0, other_0 > first && !follows_0),
            select(64u, other_1, other_1 > first && !follows_1),
        ));
        if run.y == 0u { continue; }
        let range = vec2(start_of(run.y), run.y + next - first - 1u);
        // The keys that every row of the tile sees.
        let shared_keys = select(vec2(0u), vec2(start_of(range.y), run.y), next - first == 64u);
        let visible = select(vec2(0u), ends - starts, own - first < vec2(next - first));
        workgroupBarrier();
        {% for ahead in range(slots - 2) %}
        copy_block(run.x, range, range.x / 64u + {{ ahead }}u, kv_head, thread);
        {% endfor %}

        for (var block = range.x / 64u; 64u * block < range.y; block++) {
            let slot = block % SLOTS * 2u * VALUES;
            native_await_copies(SLOTS - 3u);
            native_begin_products();
            {% for d in depths %}
            native_dot_rows(&scores, &queries_{{ d }}, slot + {{ d }}u * BLOCK_QUADS, {{ "false" if d == 0 else "true" }});
            native_dot_rows(&scores, &remainders_{{ d }}, slot + {{ d }}u * BLOCK_QUADS, true);
            {% endfor %}
            native_commit_products();
            // Every team has passed the barrier, so it is done with the slot before the last.
            copy_block(run.x, range, block + SLOTS - 2u, kv_head, thread);
            native_await_products(0u);
            native_pin_sums(&scores);

            {% for j in range(8) %}
            var scaled_{{ j }} = factor * scores[{{ j }}];
            {% endfor %}
            if 64u * block < shared_keys.x || 64u * block + 64u > shared_keys.y {
                let keys = 64u * block + lane % 4u * 2u + vec4(0u, 1u, 0u, 1u) - starts.xxyy;
                {% for j in range(8) %}
                scaled_{{ j }} = select(vec4(LOWEST), scaled_{{ j }}, keys + {{ 8 * j }}u < visible.xxyy);
                {% endfor %}
            }
            var top = scaled_0;
            {% for j in range(1, 8) %}
            top = max(top, scaled_{{ j }});
            {% endfor %}
            let before = highest;
            highest = max(highest, row_max(max(top.xz, top.yw), thread));
            let decay = exp2(before - highest);
            // A row that has seen no key yet must give masked scores no weight.
            let shift = max(highest, vec2(0.5 * LOWEST)).xxyy;
            var added = vec4<f32>();
            {% for i in range(4) %}
            {
                let a = exp2(scaled_{{ 2 * i }} - shift);
                let b = exp2(scaled_{{ 2 * i + 1 }} - shift);
                weights[{{ i }}] = packed_left(a, b);
                added += a + b;
            }
            {% endfor %}
            total = fma(total, decay, added.xz + added.yw);
            {% for d in depths %}
            native_pin_sums(&sums_{{ d }});
            {% for j in range(8) %}
            sums_{{ d }}[{{ j }}] *= decay.xxyy;
            {% endfor %}
            native_pin_sums(&sums_{{ d }});
            {% endfor %}
            native_pin_left(&weights);
            native_begin_products();
            {% for d in depths %}
            native_mix_rows(&sums_{{ d }}, &weights, slot + VALUES + {{ d }}u * BLOCK_QUADS);
            {% endfor %}
            native_commit_products();
        }
        native_await_products(0u);
    }

    total = row_sum(total, thread);
    let share = vec2(normalizer(head, highest.x, total.x), normalizer(head, highest.y, total.y));
    {% for d in depths %}
    native_pin_sums(&sums_{{ d }});
    native_keep_left(&queries_{{ d }});
    native_keep_left(&remainders_{{ d }});
    {% endfor %}
    {% for side, columns in [["x", "xy"], ["y", "zw"]] %}
    if first_row + own.{{ side }} < {{ rows }} {
        {% for j in range(head_dim // 8) %}
        {{ output }}[pairs.{{ side }} + {{ 4 * j }}u] = select(share.{{ side }} * sums_{{ j // 8 }}[{{ j % 8 }}].{{ columns }}, vec2<f32>(), ends.{{ side }} == 0u);
        {% endfor %}
    }
    {% endfor %}
}
