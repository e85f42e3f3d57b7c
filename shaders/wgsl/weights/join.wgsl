{# Copies the first words of several buffers to one, end to end. #}
{% include "lib/header.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var word = workgroup_index(id) * THREADS + thread;
    let place = word;
    {% for source, words in sources %}
    if word < {{ words }}u {
        {{ output }}[place] = {{ source }}[word];
        return;
    }
    word -= {{ words }}u;
    {% endfor %}
}
