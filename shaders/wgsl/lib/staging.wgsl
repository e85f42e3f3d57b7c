{# How flash attention moves keys and values to `staged`, eight elements at a time. They wait in
   registers as the cache has them. #}
{% if int8 %}
{% from "lib/int8.wgsl" import int8_reader, int8_quad %}
{{ int8_reader("stored_key", k) }}
{{ int8_reader("stored_value", v) }}
{{ int8_quad() }}
{% endif %}
fn keep(first_row: u32, i: u32, words: {{ "vec3" if int8 else "vec4" }}<u32>) {
    {% if (block * len // 8) % threads != 0 %}
    if i >= BLOCK * LEN / 8u { return; }
    {% endif %}
    let at = (first_row + i / (LEN / 8u)) * PITCH + i % (LEN / 8u) * 2u;
    {% if int8 %}
    staged[at] = vec4<f16>(int8_quad(words.x, words.z));
    staged[at + 1u] = vec4<f16>(int8_quad(words.y, words.z));
    {% else %}
    staged[at] = vec4<f16>(vec4(unpack2x16float(words.x), unpack2x16float(words.y)));
    staged[at + 1u] = vec4<f16>(vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
    {% endif %}
}
