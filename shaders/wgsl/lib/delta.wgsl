{# The sizes of a delta rule, and where a row's query and key are. #}
const PADDING = 0xffffffffu;
const HEADS = {{ heads }}u;
const KEY_HEADS = {{ key_heads }}u;
const KEY_QUADS = {{ key_len // 4 }}u;
const VALUE_QUADS = {{ value_len // 4 }}u;
// The rows that a workgroup stages at once.
const CHUNK = {{ chunk }}u;
// A row has its queries, then its keys, then its values.
const FIRST_VALUE = 2u * KEY_HEADS * KEY_QUADS;
const ROW_QUADS = FIRST_VALUE + HEADS * VALUE_QUADS;

fn key_head_of(head: u32) -> u32 {
    return {{ "head % KEY_HEADS" if tiled else "head / (HEADS / KEY_HEADS)" }};
}

fn query_start(row: u32, key_head: u32) -> u32 {
    return row * ROW_QUADS + key_head * KEY_QUADS;
}

fn key_start(row: u32, key_head: u32) -> u32 {
    return query_start(row, KEY_HEADS + key_head);
}
