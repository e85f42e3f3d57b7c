{# Rounds the input of a matvec of several rows once, as each of its workgroups otherwise would.
   A thread makes one run: its bytes, then its scale, its sum and its squares. #}
{% include "lib/header.wgsl" %}
{% include "lib/inputs.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = workgroup_index(id) * THREADS + thread;
    if index >= {{ rows }} * 2u * GROUPS { return; }
    let run = read_run(index / (2u * GROUPS), index % (2u * GROUPS));
    let rounded = round_run(run);
    {{ output }}[2u * index] = rounded.bytes;
    {{ output }}[2u * index + 1u] = bitcast<vec4<u32>>(vec4(rounded.scale_and_sum, run.squares, 0.0));
}
