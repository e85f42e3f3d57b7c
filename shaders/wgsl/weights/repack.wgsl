{# Converts rows from the file's layout to the device's. A thread makes one word. With `experts`, each
   `id.z` converts one expert. The list `copies` has its index in the source and its slot, and the
   uniform is where in that list the dispatch begins. #}
{% include "lib/header.wgsl" %}

const ROW_BYTES = {{ row_bytes }}u;

var<private> row_start: u32;

// Returns two bytes of the row, or zeros past its end. At an odd address only the first is valid.
fn short(at: u32) -> u32 {
    if at >= ROW_BYTES { return 0u; }
    let byte = row_start + at;
    return ({{ source }}[byte / 4u] >> (8u * (byte % 4u))) & 0xffffu;
}

fn pair(first: u32, second: u32) -> u32 {
    return short(first) | (short(second) << 16u);
}

fn word(at: u32) -> u32 {
    return pair(at, at + 2u);
}

// Returns the low or high nibbles of the word at `at`, beneath those of the word 16 bytes on.
fn nibbles(at: u32, which: u32) -> u32 {
    let both = (vec2(word(at), word(at + 16u)) >> vec2(4u * which)) & vec2(0x0f0f0f0fu);
    return both.x | (both.y << 4u);
}

// Returns run `run` of 16 weights, from 64 bytes that hold two bits of each of 256. Field b of byte j
// belongs to weight 4 * b + j.
fn two_bit_fields(at: u32, run: u32) -> u32 {
    var bits = 0u;
    for (var b = 0u; b < 4u; b++) {
        let fields = word(at + run / 8u * 32u + run % 2u * 16u + 4u * b) >> (run / 2u % 4u * 2u);
        bits |= (fields & 0x03030303u) << (2u * b);
    }
    return bits;
}

// Returns the high bits of one group, from 32 bytes that hold one bit of each of 256 weights.
fn top_bits(at: u32, group: u32) -> u32 {
    var bits = 0u;
    for (var b = 0u; b < 8u; b++) {
        bits |= ((word(at + 4u * b) >> group) & 0x01010101u) << b;
    }
    return bits;
}

{% if format.codebook %}
fn byte_at(at: u32) -> u32 {
    return short(at) & 255u;
}

// Exchanges each bit of `mask` with the one that is `distance` above it.
fn swap_bits(bits: u32, mask: u32, distance: u32) -> u32 {
    let differing = ((bits >> distance) ^ bits) & mask;
    return bits ^ differing ^ (differing << distance);
}

// Returns the signs of a group, from four fields of `count` bits. Bit 8 * j + 4 * h + l belongs to weight
// 8 * l + 4 * h + j, so fields of seven leave the top four bits free.
fn sign_bits(fields: u32, count: u32) -> u32 {
    let each = (vec4(fields) >> (vec4(0u, 1u, 2u, 3u) * count)) & vec4((1u << count) - 1u);
    let by_weight = each.x | (each.y << 8u) | (each.z << 16u) | (each.w << 24u);
    // This exchanges `l` and `j`, a bit of each at a time.
    return swap_bits(swap_bits(by_weight, 0x00aa00aau, 7u), 0x0000ccccu, 14u);
}

// Returns a word with 28 signs in its low bits, and a subscale above them.
fn signs_and_subscale(at: u32) -> u32 {
    let fields = word(at);
    return sign_bits(fields, 7u) | (fields & 0xf0000000u);
}
{% endif %}

{% with part = "repack" %}{% include "formats/" ~ format.file %}{% endwith %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    {% if experts %}
    let copy = {{ experts.copies }}[row_count + id.z];
    {% endif %}
    let first = {{ "copy.y * " ~ experts.rows ~ "u" if experts else "0u" }};
    let count = {{ experts.rows ~ "u" if experts else rows }};
    let index = first / 8u * {{ 4 * tile_quads }}u + workgroup_index(id) * THREADS + thread;
    let first_row = index / {{ 4 * tile_quads }}u * 8u;
    if first_row >= first + count { return; }
    let within = index % {{ 4 * tile_quads }}u;
    var plane = 0u;
    var start = 0u;
    var words = 4u;
    {% for plane in planes %}
    if within >= {{ 4 * plane.offset }}u {
        plane = {{ loop.index0 }}u;
        start = {{ 4 * plane.offset }}u;
        words = {{ plane.words }}u;
    }
    {% endfor %}
    let place = (within - start) / words;
    let row = first_row + place % 8u;
    {% if experts %}
    // The tiles at either end may hold rows of its neighbours.
    if row < first || row >= first + count { return; }
    {% endif %}
    row_start = min(row - first, count - 1u) * ROW_BYTES{{ " + copy.x * " ~ experts.stride ~ "u" if experts }};
    {{ output }}[index] = repacked(plane, place / 8u, (within - start) % words);
}
