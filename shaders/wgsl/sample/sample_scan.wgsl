{# Finds the best logit of each segment. A NaN or an infinity outranks all else, so it is detected. #}
{% include "lib/header.wgsl" %}
{% include "lib/logits.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = workgroup_index(id) * THREADS + thread;
    let row = index / SEGMENTS;
    if row >= {{ rows }} { return; }
    var best = vec2(0u);
    {% for i in range(16) %}
    {
        let token = min(id_in(index % SEGMENTS, {{ i }}u), VOCABULARY - 1u);
        let bits = {{ logits }}[row * {{ row_len }}u + token];
        let is_finite = (bits & 0x7f800000u) != 0x7f800000u;
        let found = select(vec2(NON_FINITE), vec2(rank(bits), token), is_finite);
        best = better(best, select(vec2(0u), found, id_in(index % SEGMENTS, {{ i }}u) < VOCABULARY));
    }
    {% endfor %}
    {{ bests }}[index] = best;
}
