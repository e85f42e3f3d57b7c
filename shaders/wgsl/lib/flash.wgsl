{# What flash.wgsl and flash_plain.wgsl share: a workgroup's tile of queries, the keys that they
   see, and where their results go.

   The queries of one KV head are numbered row by row, and a tile is QUERIES neighbours among them.
   Where rows share no keys, as with selected blocks or when many sequences decode, each is padded to
   whole tiles. The workgroup meets the keys BLOCK at a time, with a running softmax. With several
   SPLITS, that many workgroups take the blocks in turn, and attention_join.wgsl joins their results. #}
{% include "lib/keys.wgsl" %}

const GROUP = HEADS / KV_HEADS;
const QUERIES = {{ queries }}u;
const ROW_QUERIES = {{ row_queries }}u;
const BLOCK = {{ block }}u;
const SPLITS = {{ splits }}u;
// The most rows that a tile reaches into.
const TILE_ROWS = {{ (queries + row_queries - 1) // row_queries + (0 if queries % row_queries == 0 or row_queries % queries == 0 else 1) }}u;

struct Tile {
    kv_head: u32,
    split: u32,
    first_query: u32,
}

// Each row's sequence, its first key, and one past its last. A row that is padding sees none.
var<workgroup> places: array<vec4<u32>, TILE_ROWS>;

fn tile_count() -> u32 {
    return ({{ rows }} * ROW_QUERIES + QUERIES - 1u) / QUERIES;
}

// Late rows see the most keys, so they go first.
fn tile_at(index: u32) -> Tile {
    return Tile(index % KV_HEADS, index / KV_HEADS % SPLITS, (tile_count() - 1u - index / (KV_HEADS * SPLITS)) * QUERIES);
}

// Fills `places`. Returns whether the tile has a result to give, which a split past the end of all
// its rows has not.
fn stage_places(tile: Tile, thread: u32) -> bool {
    for (var i = thread; i < TILE_ROWS; i += THREADS) {
        let row = tile.first_query / ROW_QUERIES + i;
        var place = vec4<u32>();
        if row < {{ rows }} { place = vec4(sequence_of(row), first_of(row), end_of(row), 0u); }
        places[i] = place;
    }
    workgroupBarrier();
    {% if splits > 1 %}
    var end = 0u;
    for (var i = 0u; i < TILE_ROWS; i++) { end = max(end, places[i].z); }
    return tile.split * BLOCK < end;
    {% else %}
    return true;
    {% endif %}
}

// Neighbouring rows of one sequence whose keys leave no gap. Most tiles are a single run.
struct Run {
    sequence: u32,
    start: u32,
    end: u32,
    first_row: u32,
    next_row: u32,
}

fn run_from(first_row: u32) -> Run {
    let first = places[first_row];
    var run = Run(first.x, first.y, first.z, first_row, first_row + 1u);
    for (; run.next_row < TILE_ROWS; run.next_row++) {
        let place = places[run.next_row];
        if place.x != run.sequence || place.y < run.start || place.y > run.end { break; }
        run.end = max(run.end, place.z);
    }
    return run;
}

// Returns the first key that one of the tile's queries sees in a run, and how many it sees.
fn visible_keys(tile: Tile, run: Run, query: u32) -> vec2<u32> {
    let row = (tile.first_query % ROW_QUERIES + query) / ROW_QUERIES;
    let place = places[row];
    return vec2(place.y, select(0u, place.z - place.y, row >= run.first_row && row < run.next_row));
}

// Returns a key's head in the KV cache. Slots past the run may hold NaN, and 0 * NaN is NaN, so
// they read the last key instead.
fn cached_head(tile: Tile, run: Run, key: u32) -> u32 {
    return slot_of(run.sequence, min(key, run.end - 1u)) * KV_HEADS + tile.kv_head;
}

fn is_real(tile: Tile, query: u32) -> bool {
    let index = tile.first_query + query;
    return index / ROW_QUERIES < {{ rows }} && index % ROW_QUERIES < GROUP;
}

// Returns a query's place among the heads of all rows, or that of another if it is not real.
fn head_of(tile: Tile, query: u32) -> u32 {
    let index = tile.first_query + query;
    return min(index / ROW_QUERIES, {{ rows }} - 1u) * HEADS + tile.kv_head * GROUP + min(index % ROW_QUERIES, GROUP - 1u);
}

// Returns the factor for a query's sums, given its reference score and the sum of its weights.
fn finish_softmax(tile: Tile, query: u32, is_first_lane: bool, reference: f32, total: f32) -> f32 {
    {% if splits > 1 %}
    if is_first_lane && is_real(tile, query) {
        {{ split_weights }}[head_of(tile, query) * SPLITS + tile.split] = vec2(reference, total);
    }
    return select(1.0, 0.0, total == 0.0);
    {% else %}
    return normalizer(head_of(tile, query) % HEADS, reference, total);
    {% endif %}
}

fn store_result(tile: Tile, query: u32, quad: u32, factor: f32, sums: vec4<f32>) {
    if is_real(tile, query) && quad < VALUE_DIM / 4u {
        let at = (head_of(tile, query) * SPLITS + tile.split) * (VALUE_DIM / 4u) + quad;
        {{ output }}[at] = select(factor * sums, vec4<f32>(), factor == 0.0);
    }
}

// Eight elements as the KV cache has them. They wait in registers until they are staged.
alias Stored = {{ {"f32": "array<vec4<u32>, 2>", "f16": "vec4<u32>", "int8": "vec3<u32>"}[kv_type] }};

{% from "lib/int8.wgsl" import int8_reader, int8_quad %}
{{ int8_quad(subgroup) if kv_type == "int8" }}
{% for name, cache, len in [["key", k, head_dim], ["value", v, stored_value_dim]] %}
{{ int8_reader("int8_" ~ name, cache) if kv_type == "int8" }}
fn stored_{{ name }}(head: u32, octet: u32) -> Stored {
    let at = head * {{ len // 8 }}u + octet;
    {% if kv_type == "f32" %}
    return Stored({{ cache }}[2u * at], {{ cache }}[2u * at + 1u]);
    {% else %}
    return {{ "int8_" ~ name ~ "(at)" if kv_type == "int8" else cache ~ "[at]" }};
    {% endif %}
}
{% endfor %}

{% for half, words in [["first", "xy"], ["second", "zw"]] %}
fn {{ half }}_quad(stored: Stored) -> vec4<f32> {
    {% if kv_type == "f32" %}
    return bitcast<vec4<f32>>(stored[{{ loop.index0 }}]);
    {% elif kv_type == "f16" %}
    return vec4(unpack2x16float(stored.{{ words[0] }}), unpack2x16float(stored.{{ words[1] }}));
    {% else %}
    return int8_quad(stored[{{ loop.index0 }}], stored.z);
    {% endif %}
}
{% endfor %}
