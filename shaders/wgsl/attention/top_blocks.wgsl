{# Scores the blocks of a row if there is `scoring`, and selects the best if there is an `output`. With
   both, a workgroup does TOGETHER rows at a time, which share each load of a key. Only the rows in
   progress need room for scores.

   Each of LANES threads owns a stretch of blocks, which makes the order of the result a prefix sum
   over threads. Their scores are interleaved in memory. #}
{% include "lib/header.wgsl" %}

const PADDING = 0xffffffffu;
const COUNT = {{ count }}u;
const LANES = {{ lanes }}u;
const PAGES = {{ pages_per_sequence }}u;
const PER_PAGE = {{ per_page }}u;
const TOGETHER = {{ together }}u;
const ROOM = (PAGES * PER_PAGE + LANES - 1u) / LANES * LANES;

// Returns the number of complete blocks up to a row. For a padding row the sum wraps to 0.
fn whole_blocks(row: u32) -> u32 {
    return min(({{ positions }}[row] + 1u) / {{ block }}u, PAGES * PER_PAGE);
}

// Returns row `i` of those from `first` on. The last row stands in for any past the end.
fn row_at(first: u32, i: u32) -> u32 {
    return min(first + i, {{ rows }} - 1u);
}

// Returns how many blocks a thread owns for the rows from `first` on, or 0 if all blocks are selected.
fn stretch_of(first: u32) -> u32 {
    var most = 0u;
    for (var i = 0u; i < TOGETHER; i++) { most = max(most, whole_blocks(row_at(first, i))); }
    return select((most + LANES - 1u) / LANES, 0u, most <= COUNT);
}

{% if scoring %}
const OCTETS = {{ scoring.head_dim // 8 }}u;
const QUERY_QUADS = {{ scoring.heads * scoring.head_dim // 4 }}u;
{% set heads = range(together * scoring.heads) %}
var<workgroup> queries: array<vec4<f32>, TOGETHER * QUERY_QUADS>;

// Returns a block's score for each row, as an integer. Scores are never negative, so their bits order
// as they do. 0 is kept for blocks past the end.
fn ranks_of(sequence: u32, block: u32) -> array<u32, TOGETHER> {
    let page = {{ scoring.pages }}[sequence * PAGES + block / PER_PAGE];
    let entry = min(page * PER_PAGE + block % PER_PAGE, {{ scoring.last_entry }}u);
    {% for h in heads %}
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
        {% for h in heads %}
        sums_{{ h }} = fma(queries[2u * ({{ h }}u * OCTETS + octet) + {{ i }}u], k_{{ i }}, sums_{{ h }});
        {% endfor %}
        {% endfor %}
    }
    var result: array<u32, TOGETHER>;
    {% for own in heads | batch(scoring.heads) %}
    {
        var score = 0.0;
        {% for h in own %}
        let product_{{ h }} = (sums_{{ h }}.x + sums_{{ h }}.y) + (sums_{{ h }}.z + sums_{{ h }}.w);
        score += select(0.0, product_{{ h }}, product_{{ h }} > 0.0);
        {% endfor %}
        result[{{ loop.index0 }}] = bitcast<u32>(score) + 1u;
    }
    {% endfor %}
    return result;
}

fn sequence_of(row: u32) -> u32 {
    return min({{ scoring.sequences }}[row], {{ scoring.last_sequence }}u);
}

fn score_blocks(first_row: u32, room: u32, first: u32, step: u32, thread: u32) {
    let stretch = stretch_of(first_row);
    if first >= stretch * LANES { return; }
    workgroupBarrier();
    for (var i = thread; i < TOGETHER * QUERY_QUADS; i += THREADS) {
        queries[i] = {{ scoring.q }}[row_at(first_row, i / QUERY_QUADS) * QUERY_QUADS + i % QUERY_QUADS];
    }
    workgroupBarrier();
    // Each pass is for the rows of one sequence.
    for (var leader = 0u; leader < TOGETHER; leader++) {
        let sequence = sequence_of(row_at(first_row, leader));
        if leader > 0u && sequence == sequence_of(row_at(first_row, leader - 1u)) { continue; }
        var longest = 0u;
        {% for r in range(together) %}
        let is_own_{{ r }} = sequence_of(row_at(first_row, {{ r }}u)) == sequence;
        let whole_{{ r }} = select(0u, whole_blocks(row_at(first_row, {{ r }}u)), is_own_{{ r }});
        longest = max(longest, whole_{{ r }});
        {% endfor %}
        for (var i = first + thread; i < stretch * LANES; i += step) {
            let block = i % LANES * stretch + i / LANES;
            var found: array<u32, TOGETHER>;
            if block < longest { found = ranks_of(sequence, block); }
            {% for r in range(together) %}
            if is_own_{{ r }} { {{ ranks }}[room + {{ r }}u * ROOM + i] = select(0u, found[{{ r }}], block < whole_{{ r }}); }
            {% endfor %}
        }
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

fn select_blocks(row: u32, room: u32, stretch: u32, thread: u32) {
    let whole = whole_blocks(row);
    if whole <= COUNT {
        for (var i = thread; i < COUNT; i += LANES) {
            {{ output }}[row * COUNT + i] = select(PADDING, i, i < whole);
        }
        return;
    }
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
    let room = id.x * TOGETHER * ROOM;
    for (var first = id.x * TOGETHER; first < {{ rows }}; first += {{ scoring.workgroups }}u * TOGETHER) {
        score_blocks(first, room, 0u, LANES, thread);
        for (var i = 0u; i < min(TOGETHER, {{ rows }} - first); i++) {
            select_blocks(first + i, room + i * ROOM, stretch_of(first), thread);
        }
    }
    {% elif scoring %}
    score_blocks(id.y, id.y * ROOM, id.x * THREADS, {{ scoring.workgroups }}u * THREADS, thread);
    {% else %}
    select_blocks(id.x, id.x * ROOM, stretch_of(id.x), thread);
    {% endif %}
}
