{# `entry_FORMAT(i)` is word `i` of a format's codebook. A kernel with room for it in workgroup
   memory sets `codebook_words`, and calls `stage_codebook_FORMAT` ahead of a barrier. Any other
   reads the device's buffer. #}
{% if codebook_words %}
var<workgroup> codebook: array<u32, {{ codebook_words }}>;
{% endif %}

{% for format in formats if format.codebook %}
{% set book = format.codebook %}
fn entry_{{ format.name }}(i: u32) -> u32 {
    return {{ "codebook[i]" if codebook_words else codebooks ~ "[" ~ book.start ~ "u + i]" }};
}

{% if codebook_words %}
fn stage_codebook_{{ format.name }}(thread: u32) {
    {% set iterations = range(0, book.words, threads) %}
    {% for first in iterations %}
    let word_{{ first }} = {{ codebooks }}[{{ book.start }}u + min({{ first }}u + thread, {{ book.words - 1 }}u)];
    {% endfor %}
    {% for first in iterations %}
    {% if first + threads > book.words %}
    if thread >= {{ book.words - first }}u { return; }
    {% endif %}
    codebook[{{ first }}u + thread] = word_{{ first }};
    {% endfor %}
}
{% endif %}
{% endfor %}

// Applies signs to the magnitudes of four weights, none of which is 0. See `sign_bits` in repack.wgsl.
fn with_signs(sizes: u32, signs: u32, quad: u32) -> u32 {
    let negative = (signs >> (quad / 2u + quad % 2u * 4u)) & 0x01010101u;
    return (sizes ^ (255u * negative)) + negative;
}

// Fills the top four bits with the signs that give each 8 weights an even number of negative ones.
fn even_signs(word: u32) -> u32 {
    let stored = word & 0x0fffffffu;
    let halves = stored ^ (stored << 16u);
    let bytes = halves ^ (halves << 8u);
    return stored | ((bytes ^ (bytes << 4u)) & 0xf0000000u);
}

// Returns the odd factor that a subscale of the IQ formats stands for.
fn odd(subscale: u32) -> f32 {
    return f32(2u * subscale + 1u);
}
