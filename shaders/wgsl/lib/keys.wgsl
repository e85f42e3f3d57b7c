{# Which keys a row sees, and where they are. Scores are in base 2.

   Positions, sequences and pages may hold anything, so each is clamped to the table that it indexes. #}
const PADDING = 0xffffffffu;
const LOG2_E = 1.4426950409;
const HEADS = {{ heads }}u;
const KV_HEADS = {{ kv_heads }}u;
const HEAD_DIM = {{ head_dim }}u;
const VALUE_DIM = {{ value_dim }}u;

{% if table %}
// Returns how many keys a row's sequence has up to the row. For a padding row that wraps to 0.
fn length_at(row: u32) -> u32 {
    return min({{ table.positions }}[row] + 1u, {{ table.context }}u);
}

fn table_row(row: u32) -> u32 {
    return {{ "min(" ~ table.sequences ~ "[row], " ~ table.last_sequence ~ "u)" if table.last_sequence > 0 else "0u" }};
}

fn paged_slot(sequence: u32, position: u32) -> u32 {
    const PAGE = {{ table.page_size }}u;
    let page = {{ table.pages }}[sequence * {{ table.pages_per_sequence }}u + position / PAGE];
    return min(page * PAGE + position % PAGE, {{ table.last_slot }}u);
}
{% endif %}

// Returns one past the last key that a row sees.
fn end_of(row: u32) -> u32 {
    {% if selected %}
    let end = length_at(row);
    return min(end / {{ selected.len }}u, {{ selected.count }}u) * {{ selected.len }}u + end % {{ selected.len }}u;
    {% elif span_ends %}
    let own = length_at(row);
    return select(max(own, min({{ span_ends }}[row] + 1u, {{ table.context }}u)), 0u, own == 0u);
    {% elif table %}
    return length_at(row);
    {% else %}
    return {{ "row + 1u" if causal else rows }};
    {% endif %}
}

// Returns the first key that a row sees, given one past its own position.
fn start_of(end: u32) -> u32 {
    let in_window = {{ "max(end, " ~ window ~ "u) - " ~ window ~ "u" if window else "0u" }};
    {% if chunk %}
    return max(in_window, (max(end, 1u) - 1u) / {{ chunk }}u * {{ chunk }}u);
    {% else %}
    return in_window;
    {% endif %}
}

// Returns the first key that a row sees, also where a span takes its end past its own position.
fn first_of(row: u32) -> u32 {
    return start_of({{ "length_at(row)" if span_ends else "end_of(row)" }});
}

// Turns dot products of queries and keys into scores.
fn scores_of(dots: vec4<f32>) -> vec4<f32> {
    {% if soft_cap %}
    // This is tanh, whose built-in form is too coarse on some GPUs.
    let power = exp2(min(dots * (2.0 * LOG2_E * {{ scale }} / {{ soft_cap }}), vec4(60.0)));
    return (power - 1.0) / (power + 1.0) * ({{ soft_cap }} * LOG2_E);
    {% else %}
    return dots * ({{ scale }} * LOG2_E);
    {% endif %}
}

{% if selected %}
// Each row is a sequence of its own: its selected blocks, and then the block that is not whole.
fn sequence_of(row: u32) -> u32 {
    return row;
}

fn slot_of(row: u32, key: u32) -> u32 {
    const SPAN = {{ selected.len }}u;
    const COUNT = {{ selected.count }}u;
    let whole = length_at(row) / SPAN;
    let listed = min({{ selected.ids }}[row * COUNT + min(key / SPAN, COUNT - 1u)], whole - 1u);
    let position = select(whole, listed, key / SPAN < min(whole, COUNT)) * SPAN + key % SPAN;
    return paged_slot(table_row(row), position);
}
{% else %}
fn sequence_of(row: u32) -> u32 {
    return {{ "table_row(row)" if table else "0u" }};
}

fn slot_of(sequence: u32, key: u32) -> u32 {
    {% if table %}
    return paged_slot(sequence, key);
    {% else %}
    return key;
    {% endif %}
}
{% endif %}

// Returns the factor for a head's sum of values, given its highest score and sum of weights.
fn normalizer(head: u32, highest: f32, total: f32) -> f32 {
    if total == 0.0 { return 0.0; }
    {% if sinks %}
    return 1.0 / (total + exp2(min({{ sinks }}[head] * LOG2_E - highest, 126.0)));
    {% else %}
    return 1.0 / total;
    {% endif %}
}
