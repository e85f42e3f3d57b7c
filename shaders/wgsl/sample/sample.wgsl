{# Picks a row's token. Top-k and top-p become a lowest rank, found a byte at a time from
   histograms; their counts are integers, so the order of threads cannot change the result.
   Segments whose best logit is under the lowest rank so far are never read. A usual top-k leaves
   so few finalists that they are compared with each other instead. #}
{% include "lib/header.wgsl" %}
{% include "lib/logits.wgsl" %}

var<workgroup> shares: array<vec2<u32>, THREADS>;
var<workgroup> bins: array<atomic<u32>, 256>;
var<workgroup> bin_sums: array<u32, 16>;
const FINALISTS = 128u;
// The rank and the token of each finalist.
var<workgroup> finalists: array<vec2<u32>, FINALISTS>;

var<private> row: u32;
var<private> thread: u32;
var<private> highest: f32;
var<private> temperature: f32;
var<private> seed: vec2<u32>;
// The best rank among this thread's segments.
var<private> own_best: u32;

{% macro for_each_logit(lowest) %}
    for (var segment = thread; segment < SEGMENTS; segment += THREADS) {
        if {{ bests }}[row * SEGMENTS + segment].x < {{ lowest }} { continue; }
        var keys: array<u32, 16>;
        {% for i in range(16) %}
        keys[{{ i }}] = rank({{ logits }}[row * {{ row_len }}u + min(id_in(segment, {{ i }}u), VOCABULARY - 1u)]);
        {% endfor %}
        for (var i = 0u; i < 16u; i++) {
            let token = id_in(segment, i);
            let key = keys[i];
            if token < VOCABULARY && key >= {{ lowest }} { {{ caller() }} }
        }
    }
{% endmacro %}
{% macro reduce(name, joined) %}
fn {{ name }}(own: vec2<u32>) -> vec2<u32> {
    workgroupBarrier();
    shares[thread] = own;
    for (var distance = THREADS / 2u; distance > 0u; distance /= 2u) {
        workgroupBarrier();
        if thread < distance {
            let a = shares[thread];
            let b = shares[thread + distance];
            shares[thread] = {{ joined }};
        }
    }
    return workgroupUniformLoad(&shares[0]);
}
{% endmacro %}
{{ reduce("best_of_all", "better(a, b)") }}
{{ reduce("sum_of_all", "vec2(bitcast<u32>(bitcast<f32>(a.x) + bitcast<f32>(b.x)), 0u)") }}

fn log_weight(key: u32) -> f32 {
    return (unrank(key) - highest) / temperature;
}

fn mix_bits(word: u32) -> u32 {
    var x = (word ^ (word >> 16u)) * 0x85ebca6bu;
    x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return x ^ (x >> 16u);
}

// A GPU's logarithm is too coarse near 1, where the largest noise comes from: use its series.
fn gumbel(bits: u32) -> f32 {
    let v = min((f32(bits) + 0.5) / 4294967296.0, 0.99999994);
    return -log(select(-log(1.0 - v), v * (1.0 + v * (0.5 + v * (1.0 / 3.0 + 0.25 * v))), v < 0.03));
}

// Returns a token's rank after Gumbel noise is added, with the token. The highest is the sample.
fn perturbed(key: u32, token: u32) -> vec2<u32> {
    let noise = gumbel(mix_bits(mix_bits(token ^ seed.x) + seed.y));
    return vec2(rank(bitcast<u32>(log_weight(key) + noise)), token);
}

// What `cut` measures. Counting threads' best ranks gives only a rough floor for top-k, so that
// search stops after two bytes.
const COUNT_THREADS = 0u;
const COUNT_LOGITS = 1u;
const WEIGH_LOGITS = 2u;

// Returns the highest rank, from `floor` up, at and above which the measure reaches `goal`.
fn cut(measure: u32, floor: u32, goal: u32, unit: f32) -> u32 {
    var found = 0u;
    var missing = goal;
    for (var shift = 24u; shift < 32u; shift -= 8u) {
        if measure == COUNT_THREADS && shift < 16u { break; }
        workgroupBarrier();
        if thread < 256u { atomicStore(&bins[thread], 0u); }
        workgroupBarrier();
        let lowest = max(floor, found);
        if measure == COUNT_THREADS {
            let bin = (own_best >> shift) - (found >> shift);
            if bin < 256u { atomicAdd(&bins[bin], 1u); }
        } else {
            {% call for_each_logit("lowest") %}
                let bin = (key >> shift) - (found >> shift);
                let amount = select(1u, u32(exp(log_weight(key)) * unit + 0.5), measure == WEIGH_LOGITS);
                if bin < 256u && amount > 0u { atomicAdd(&bins[bin], amount); }
            {% endcall %}
        }
        {% include "lib/choose_bin.wgsl" %}
    }
    return max(floor, found);
}

// Returns how many logits rank from `floor` up, and stores them in `finalists` if they fit.
fn gather_finalists(floor: u32) -> u32 {
    workgroupBarrier();
    if thread == 0u { atomicStore(&bins[0], 0u); }
    workgroupBarrier();
    if own_best >= floor {
        {% call for_each_logit("floor") %}
            let place = atomicAdd(&bins[0], 1u);
            if place < FINALISTS { finalists[place] = vec2(key, token); }
        {% endcall %}
    }
    workgroupBarrier();
    if thread == 0u { bin_sums[0] = atomicLoad(&bins[0]); }
    return workgroupUniformLoad(&bin_sums[0]);
}

// Returns this thread's finalist, if top-k and top-p keep it, or else zeros.
fn kept_finalist(count: u32, top_k: u32, top_p: f32) -> vec2<u32> {
    let own = finalists[min(thread, count - 1u)];
    let others = select(0u, count, thread < count);
    var higher = 0u;
    for (var i = 0u; i < others; i++) { higher += u32(finalists[i].x > own.x); }
    shares[thread] = vec2(own.x, select(0u, u32(exp(log_weight(own.x)) * 16777216.0 + 0.5), higher < top_k));
    workgroupBarrier();
    var total = 0u;
    var above = 0u;
    for (var i = 0u; i < others; i++) {
        total += shares[i].y;
        above += select(0u, shares[i].y, shares[i].x > own.x);
    }
    let is_likely = top_p >= 1.0 || above == 0u || f32(above) < top_p * f32(total);
    return select(vec2(0u), own, thread < count && higher < top_k && is_likely);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    row = workgroup_index(id);
    thread = index;
    if row >= {{ rows }} { return; }
    let options = {{ settings }}[2u * row];
    seed = {{ settings }}[2u * row + 1u].xy;
    var best = vec2(0u);
    for (var segment = thread; segment < SEGMENTS; segment += THREADS) {
        best = better(best, {{ bests }}[row * SEGMENTS + segment]);
    }
    own_best = best.x;
    best = best_of_all(best);
    highest = unrank(best.x);
    temperature = bitcast<f32>(options.x);

    if best.y != NON_FINITE && temperature > 0.0 {
        let top_p = bitcast<f32>(options.z);
        let min_p = bitcast<f32>(options.w);
        // The noise is under 23 and over -3, so nothing further down can win or add weight.
        var floor = min(rank(bitcast<u32>(highest - 30.0 * temperature)), best.x);
        var least = 0u;
        if min_p > 0.0 {
            least = min(rank(bitcast<u32>(highest + temperature * log(min(min_p, 1.0)))), best.x);
        }
        let has_top_k = options.y > 0u && options.y < VOCABULARY;
        var count = VOCABULARY + FINALISTS;
        if has_top_k && options.y <= THREADS {
            floor = cut(COUNT_THREADS, floor, options.y, 0.0);
            count = gather_finalists(floor);
        }
        if count <= FINALISTS {
            let own = kept_finalist(count, options.y, top_p);
            best = select(vec2(0u), perturbed(own.x, own.y), own.x > 0u && own.x >= least);
        } else {
            if has_top_k { floor = cut(COUNT_LOGITS, floor, options.y, 0.0); }
            if top_p < 1.0 {
                var total = 0.0;
                {% call for_each_logit("floor") %}total += exp(log_weight(key));{% endcall %}
                total = bitcast<f32>(sum_of_all(vec2(bitcast<u32>(total), 0u)).x);
                floor = cut(WEIGH_LOGITS, floor, max(u32(top_p * 2147483648.0), 1u), 2147483648.0 / total);
            }
            floor = min(max(floor, least), best.x);
            best = vec2(0u);
            {% call for_each_logit("floor") %}best = better(best, perturbed(key, token));{% endcall %}
        }
        best = best_of_all(best);
    }
    if thread == 0u { {{ output }}[row] = best.y; }
}
