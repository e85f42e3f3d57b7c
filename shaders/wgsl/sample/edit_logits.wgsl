{# Applies penalties, a bias and a mask to logits. A workgroup has a span of one row, and first
   looks through the row's entries for those in its span. #}
{% include "lib/header.wgsl" %}
{% set own = range(span // threads) %}

const LEN = {{ len }}u;
const SPAN = {{ span }}u;
const SPANS = (LEN + SPAN - 1u) / SPAN;
const FLAG = 0x80000000u;

// For each logit of the span, its last entry's number from 1, or 0 if it has none.
var<workgroup> places: array<atomic<u32>, SPAN>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_index(id) / SPANS;
    if row >= {{ rows }} { return; }
    let first = workgroup_index(id) % SPANS * SPAN;
    let header = {{ settings }}[2u * row + 1u].zw;
    let count = min(header.x & ~FLAG, {{ capacity }}u);
    let start = row * {{ words }}u;
    {% for i in own %}
    let bits_{{ i }} = {{ logits }}[row * LEN + min(first + thread + {{ i * threads }}u, LEN - 1u)];
    atomicStore(&places[thread + {{ i * threads }}u], 0u);
    {% endfor %}
    workgroupBarrier();
    for (var entry = thread; entry < count; entry += THREADS) {
        let place = ({{ edits }}[start + 2u * entry] & ~FLAG) - first;
        if place < SPAN { atomicMax(&places[place], entry + 1u); }
    }
    workgroupBarrier();
    {% for i in own %}
    if first + thread + {{ i * threads }}u < LEN {
        let token = first + thread + {{ i * threads }}u;
        let entry = atomicLoad(&places[token - first]);
        {{ output }}[row * LEN + token] = edited(bits_{{ i }}, token, entry, start, count, header);
    }
    {% endfor %}
}

fn edited(bits: u32, token: u32, entry: u32, start: u32, count: u32, header: vec2<u32>) -> u32 {
    if (bits & 0x7f800000u) == 0x7f800000u { return bits; }
    if header.x >= FLAG {
        let mask = {{ edits }}[start + 2u * count + token / 32u];
        if ((mask >> (token % 32u)) & 1u) == 0u { return {{ banned }}u; }
    }
    if entry == 0u { return bits; }
    let at = start + 2u * (entry - 1u);
    var logit = bitcast<f32>(bits);
    if {{ edits }}[at] >= FLAG {
        let repetition = bitcast<f32>(header.y);
        logit = select(logit / repetition, logit * repetition, logit < 0.0);
    }
    return bitcast<u32>(logit + bitcast<f32>({{ edits }}[at + 1u]));
}
