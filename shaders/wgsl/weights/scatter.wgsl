{# Copies rows to their places in a buffer. The source has a record for each `id.y`: the row's offset,
   then its words. The uniform is the number of words in a row. #}
{% include "lib/header.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let word = id.x * THREADS + thread;
    if word >= row_count { return; }
    let record = id.y * (row_count + 1u);
    {{ output }}[{{ source }}[record] + word] = {{ source }}[record + 1u + word];
}
