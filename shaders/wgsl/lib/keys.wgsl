{# Which keys a row sees, and where they are. Scores are in base 2. #}
const PADDING = 0xffffffffu;
const LOG2_E = 1.4426950409;
const HEADS = {{ heads }}u;
const KV_HEADS = {{ kv_heads }}u;
const LEN = {{ len }}u;

// One past the last key that a row sees. For a padding row that wraps to 0.
fn end_of(row: u32) -> u32 {
    {% if chosen %}
    let end = {{ table.positions }}[row] + 1u;
    return min(end / {{ chosen.len }}u, {{ chosen.count }}u) * {{ chosen.len }}u + end % {{ chosen.len }}u;
    {% elif table %}
    return {{ table.positions }}[row] + 1u;
    {% else %}
    return {{ "row + 1u" if causal else rows }};
    {% endif %}
}

fn start_of(end: u32) -> u32 {
    return {{ "max(end, " ~ window ~ "u) - " ~ window ~ "u" if window else "0u" }};
}

{% if chosen %}
// Each row is a sequence of its own: its chosen blocks, and then the block that is not whole.
fn sequence_of(row: u32) -> u32 {
    return row;
}

fn slot_of(row: u32, key: u32) -> u32 {
    const PAGE = {{ table.page_size }}u;
    const SPAN = {{ chosen.len }}u;
    const COUNT = {{ chosen.count }}u;
    let whole = ({{ table.positions }}[row] + 1u) / SPAN;
    let listed = min({{ chosen.ids }}[row * COUNT + min(key / SPAN, COUNT - 1u)], whole - 1u);
    let position = select(whole, listed, key / SPAN < min(whole, COUNT)) * SPAN + key % SPAN;
    let sequence = {{ table.sequences ~ "[row]" if table.several else "0u" }};
    return {{ table.pages }}[sequence * {{ table.pages_per_sequence }}u + position / PAGE] * PAGE + position % PAGE;
}
{% else %}
fn sequence_of(row: u32) -> u32 {
    return {{ table.sequences ~ "[row]" if table and table.several else "0u" }};
}

fn slot_of(sequence: u32, key: u32) -> u32 {
    {% if table %}
    const PAGE = {{ table.page_size }}u;
    return {{ table.pages }}[sequence * {{ table.pages_per_sequence }}u + key / PAGE] * PAGE + key % PAGE;
    {% else %}
    return key;
    {% endif %}
}
{% endif %}

// What a head's sum of values is multiplied by, given its highest score and sum of weights.
fn normalizer(head: u32, highest: f32, total: f32) -> f32 {
    if total == 0.0 { return 0.0; }
    {% if sinks %}
    return 1.0 / (total + exp2(min({{ sinks }}[head] * LOG2_E - highest, 126.0)));
    {% else %}
    return 1.0 / total;
    {% endif %}
}
