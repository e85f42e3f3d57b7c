{# Scores the blocks of a row if there is `scoring`, and selects the best if there is an `output`. With
   both, a workgroup does one row after another, so only the rows in progress need room for scores.

   Each of LANES threads owns a stretch of blocks, which makes the order of the result a prefix sum
   over threads. Their scores are interleaved in memory. #}
{% include "lib/header.wgsl" %}

const PADDING = 0xffffffffu;
const COUNT = {{ count }}u;
const LANES = {{ lanes }}u;
const PAGES = {{ pages_per_sequence }}u;
const PER_PAGE = {{ per_page }}u;
const ROOM = (PAGES * PER_PAGE + LANES - 1u) / LANES * LANES;

// Returns the number of complete blocks up to a row. For a padding row the sum wraps to 0.
fn whole_blocks(row: u32) -> u32 {
    return min(({{ positions }}[row] + 1u) / {{ block }}u, PAGES * PER_PAGE);
}

{% if scoring %}
const OCTETS = {{ scoring.head_dim // 8 }}u;
var<workgroup> queries: array<vec4<f32>, {{ scoring.heads * scoring.head_dim // 4 }}>;

// Returns a block's score as an integer. Scores are never negative, so their bits order as they do.
// 0 is kept for blocks past the end.
fn rank_of(sequence: u32, block: u32) -> u32 {
    let page = {{ scoring.pages }}[sequence * PAGES + block / PER_PAGE];
    let entry = min(page * PER_PAGE + block % PER_PAGE, {{ scoring.last_entry }}u);
    {% for h in range(scoring.heads) %}
    var sums_{{ h }} = vec4<f32>();
    {% endfor %}
    for (var octet = 0u; octet < OCTETS; octet += {{ scoring.batch }}u) {
        {% for i in range(scoring.batch) %}
        {% if scoring.half %}
        let words_{{ i }} = {{ scoring.keys }}[entry * OCTETS + octet + {{ i }}u];
        {% else %}
        let k_{{ 2 * i }} = bitcast<vec4<f32>>({{ scoring.keys }}[2u * (entry * OCTETS + octet) + {{ 2 * i }}u]);
        let k_{{ 2 * i + 1 }} = bitcast<vec4<f32>>({{ scoring.keys }}[2u * (entry * OCTETS + octet) + {{ 2 * i + 1 }}u]);
        {% endif %}
        {% endfor %}
        {% for i in range(2 * scoring.batch) %}
        {% if scoring.half %}
        let k_{{ i }} = vec4(unpack2x16float(words_{{ i // 2 }}[{{ i % 2 * 2 }}]), unpack2x16float(words_{{ i // 2 }}[{{ i % 2 * 2 + 1 }}]));
        {% endif %}
        {% for h in range(scoring.heads) %}
        sums_{{ h }} = fma(queries[2u * ({{ h }}u * OCTETS + octet) + {{ i }}u], k_{{ i }}, sums_{{ h }});
        {% endfor %}
        {% endfor %}
    }
    var score = 0.0;
    {% for h in range(scoring.heads) %}
    let product_{{ h }} = (sums_{{ h }}.x + sums_{{ h }}.y) + (sums_{{ h }}.z + sums_{{ h }}.w);
    score += select(0.0, product_{{ h }}, product_{{ h }} > 0.0);
    {% endfor %}
    return bitcast<u32>(score) + 1u;
}

fn score_blocks(row: u32, room: u32, first: u32, step: u32, thread: u32) {
    let whole = whole_blocks(row);
    let stretch = (whole + LANES - 1u) / LANES;
    if whole <= COUNT || first >= stretch * LANES { return; }
    workgroupBarrier();
    for (var i = thread; i < {{ scoring.heads * scoring.head_dim // 4 }}u; i += THREADS) {
        queries[i] = {{ scoring.q }}[row * {{ scoring.heads * scoring.head_dim // 4 }}u + i];
    }
    workgroupBarrier();
    let sequence = min({{ scoring.sequences }}[row], {{ scoring.last_sequence }}u);
    for (var i = first + thread; i < stretch * LANES; i += step) {
        let block = i % LANES * stretch + i / LANES;
        var rank = 0u;
        if block < whole { rank = rank_of(sequence, block); }
        {{ ranks }}[room + i] = rank;
    }
}
{% endif %}

{% if output %}
var<workgroup> bins: array<atomic<u32>, 256>;
var<workgroup> bin_sums: array<u32, 16>;
var<workgroup> shares: array<vec2<u32>, LANES>;

{# Runs `caller` on each of the thread's ranks, with four loads in flight at once. #}
{% macro for_each_rank() %}
    for (var i = 0u; i < stretch; i += 4u) {
        let four = vec4({% for j in range(4) %}{{ ranks }}[room + min(i + {{ j }}u, stretch - 1u) * LANES + thread], {% endfor %});
        {% for j in range(4) %}
        if i + {{ j }}u < stretch { {{ caller("four[" ~ j ~ "]", "thread * stretch + i + " ~ j ~ "u") }} }
        {% endfor %}
    }
{% endmacro %}

// Returns the lowest rank that is selected, and how many blocks of just that rank are. It is found a
// byte at a time from histograms, whose counts do not depend on the order of threads.
fn find_cut(room: u32, stretch: u32, thread: u32) -> vec2<u32> {
    var found = 0u;
    var missing = COUNT;
    for (var shift = 24u; shift < 32u; shift -= 8u) {
        workgroupBarrier();
        for (var bin = thread; bin < 256u; bin += LANES) { atomicStore(&bins[bin], 0u); }
        workgroupBarrier();
        {% call(rank, block) for_each_rank() %}
            let bin = ({{ rank }} >> shift) - (found >> shift);
            if bin < 256u { atomicAdd(&bins[bin], 1u); }
        {% endcall %}
        {% include "lib/choose_bin.wgsl" %}
    }
    return vec2(found, missing);
}

fn sum_of_earlier_threads(own: vec2<u32>, thread: u32) -> vec2<u32> {
    var sum = own;
    for (var distance = 1u; distance < LANES; distance *= 2u) {
        workgroupBarrier();
        shares[thread] = sum;
        workgroupBarrier();
        if thread >= distance { sum += shares[thread - distance]; }
    }
    return sum - own;
}

fn select_blocks(row: u32, room: u32, thread: u32) {
    let whole = whole_blocks(row);
    if whole <= COUNT {
        for (var i = thread; i < COUNT; i += LANES) {
            {{ output }}[row * COUNT + i] = select(PADDING, i, i < whole);
        }
        return;
    }
    let stretch = (whole + LANES - 1u) / LANES;
    let cut = find_cut(room, stretch, thread);
    // The blocks above the cut, and those on it.
    var counts = vec2(0u);
    {% call(rank, block) for_each_rank() %}counts += vec2(u32({{ rank }} > cut.x), u32({{ rank }} == cut.x));{% endcall %}
    counts = sum_of_earlier_threads(counts, thread);
    {% call(rank, block) for_each_rank() %}
        if {{ rank }} > cut.x || ({{ rank }} == cut.x && counts.y < cut.y) {
            {{ output }}[row * COUNT + counts.x + min(counts.y, cut.y)] = {{ block }};
            counts += vec2(u32({{ rank }} > cut.x), u32({{ rank }} == cut.x));
        }
    {% endcall %}
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    {% if scoring and output %}
    // A thread reads only the scores that it wrote.
    for (var row = id.x; row < {{ rows }}; row += {{ scoring.workgroups }}u) {
        score_blocks(row, id.x * ROOM, 0u, LANES, thread);
        select_blocks(row, id.x * ROOM, thread);
    }
    {% elif scoring %}
    score_blocks(id.y, id.y * ROOM, id.x * THREADS, {{ scoring.workgroups }}u * THREADS, thread);
    {% else %}
    select_blocks(id.x, id.x * ROOM, thread);
    {% endif %}
}
