{# Picks a row's token. Top-k and top-p become a lowest rank, found a byte at a time from
   histograms; their counts are integers, so the order of threads cannot change the result.
   Segments whose best logit is under the lowest rank so far are never read. #}
{% include "lib/head.wgsl" %}
{% include "lib/logits.wgsl" %}

var<workgroup> shares: array<vec2<u32>, THREADS>;
var<workgroup> bins: array<atomic<u32>, 256>;
var<workgroup> bin_sums: array<u32, 16>;

var<private> row: u32;
var<private> thread: u32;
var<private> highest: f32;
var<private> temperature: f32;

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

const COUNT_SEGMENTS = 0u;
const COUNT_LOGITS = 1u;
const WEIGH_LOGITS = 2u;

// The highest rank, from `floor` up, at and above which the measure reaches `goal`.
fn cut(measure: u32, floor: u32, goal: u32, unit: f32) -> u32 {
    var found = 0u;
    var missing = goal;
    for (var shift = 24u; shift < 32u; shift -= 8u) {
        workgroupBarrier();
        if thread < 256u { atomicStore(&bins[thread], 0u); }
        workgroupBarrier();
        let lowest = max(floor, found);
        if measure == COUNT_SEGMENTS {
            for (var segment = thread; segment < SEGMENTS; segment += THREADS) {
                let bin = ({{ bests }}[row * SEGMENTS + segment].x >> shift) - (found >> shift);
                if bin < 256u { atomicAdd(&bins[bin], 1u); }
            }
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

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    row = unfold(id);
    thread = index;
    if row >= {{ rows }} { return; }
    let options = {{ settings }}[2u * row];
    let seed = {{ settings }}[2u * row + 1u];
    var best = vec2(0u);
    for (var segment = thread; segment < SEGMENTS; segment += THREADS) {
        best = better(best, {{ bests }}[row * SEGMENTS + segment]);
    }
    best = best_of_all(best);
    highest = unrank(best.x);
    temperature = bitcast<f32>(options.x);

    if best.y != NON_FINITE && temperature > 0.0 {
        let top_p = bitcast<f32>(options.z);
        let min_p = bitcast<f32>(options.w);
        // The noise is under 23 and over -3, so nothing further down can win or add weight.
        var floor = rank(bitcast<u32>(highest - 30.0 * temperature));
        if options.y > 0u && options.y < VOCABULARY {
            floor = cut(COUNT_LOGITS, cut(COUNT_SEGMENTS, floor, options.y, 0.0), options.y, 0.0);
        }
        if top_p < 1.0 {
            var total = 0.0;
            {% call for_each_logit("floor") %}total += exp(log_weight(key));{% endcall %}
            total = bitcast<f32>(sum_of_all(vec2(bitcast<u32>(total), 0u)).x);
            floor = cut(WEIGH_LOGITS, floor, max(u32(top_p * 2147483648.0), 1u), 2147483648.0 / total);
        }
        if min_p > 0.0 {
            floor = max(floor, rank(bitcast<u32>(highest + temperature * log(min(min_p, 1.0)))));
        }
        floor = min(floor, best.x);
        best = vec2(0u);
        {% call for_each_logit("floor") %}
            let noise = gumbel(mix_bits(mix_bits(token ^ seed.x) + seed.y));
            best = better(best, vec2(rank(bitcast<u32>(log_weight(key) + noise)), token));
        {% endcall %}
        best = best_of_all(best);
    }
    if thread == 0u { {{ output }}[row] = best.y; }
}
