{# How the rows of a chunk act on each other in the delta rule, which does not depend on the state.
   A workgroup has one chunk and one key head, and a thread has a `later` and an `earlier` row.

   For each head it makes a table of CHUNK by CHUNK entries. With the query and the keys normalized,
   and `decay` what remains at the later row of what the earlier one added, an entry is:

       x: beta * decay * (later key . earlier key); on the diagonal, the factor that normalizes the query
       y: decay * (later query . earlier key)
       z: decay * the factor that normalizes the earlier key
       w: what remains at the later row of the state before the earlier one #}
{% include "lib/header.wgsl" %}
{% include "lib/delta.wgsl" %}

// The factors that normalize each row's query and key.
var<workgroup> norms: array<vec2<f32>, CHUNK>;

fn total(x: vec4<f32>) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let chunk = workgroup_index(id) / KEY_HEADS;
    if chunk * CHUNK >= {{ rows }} { return; }
    let key_head = workgroup_index(id) % KEY_HEADS;
    let later = thread % CHUNK;
    let earlier = thread / CHUNK;
    let row = min(chunk * CHUNK + later, {{ rows }} - 1u);
    let earlier_row = min(chunk * CHUNK + earlier, {{ rows }} - 1u);
    var key_dots = vec4<f32>();
    var query_dots = vec4<f32>();
    var query_squares = vec4<f32>();
    for (var quad = 0u; quad < KEY_QUADS; quad++) {
        let query = {{ qkv }}[query_start(row, key_head) + quad];
        let earlier_key = {{ qkv }}[key_start(earlier_row, key_head) + quad];
        key_dots = fma({{ qkv }}[key_start(row, key_head) + quad], earlier_key, key_dots);
        query_dots = fma(query, earlier_key, query_dots);
        query_squares = fma(query, query, query_squares);
    }
    if later == earlier {
        norms[later] = inverseSqrt(vec2(total(query_squares), total(key_dots)) + {{ eps }}) * vec2({{ scale }}, 1.0);
    }
    workgroupBarrier();
    let overlaps = vec2(total(key_dots), total(query_dots)) * norms[later].yx * norms[earlier].y;

    for (var i = 0u; i < HEADS / KEY_HEADS; i++) {
        let head = {{ "i * KEY_HEADS + key_head" if tiled else "key_head * (HEADS / KEY_HEADS) + i" }};
        var log_decay = 0.0;
        for (var between = earlier_row + 1u; between <= row; between++) {
            log_decay += {{ log_decay }}[between * HEADS + head];
        }
        let decay = exp(log_decay);
        {{ table }}[(chunk * HEADS + head) * CHUNK * CHUNK + thread] = vec4(
            select({{ beta }}[row * HEADS + head] * decay * overlaps.x, norms[later].x, later == earlier),
            decay * overlaps.y,
            decay * norms[earlier].y,
            decay * exp({{ log_decay }}[earlier_row * HEADS + head]),
        );
    }
}
