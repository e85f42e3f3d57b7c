{# Matrix products for many rows on Hopper. Weights are the left operand, so they go from their
   packed form to the matrix units through registers alone; inputs are copied into a ring of slots.

   A thread decodes a whole group of two weight rows, and four threads make a step of 128. That
   shuffles the depth, and prepare.wgsl shuffles the inputs alike. The two rows are of the two
   matrices of a gated projection, or else 8 columns apart. Teams divide the tile's columns,
   and where there are too few tiles, also its depth, in SLICES. #}
{% include "lib/header.wgsl" %}
{% include "lib/segments.wgsl" %}
{% set slots = 6 %}
{% with copied = [prepared], staged_blocks = slots * slices * row_blocks %}{% include "lib/hopper.wgsl" %}{% endwith %}
{% set iterations = range(4 * row_blocks // teams) %}

const GROUPS = {{ groups }}u;
const SLICES = {{ slices }}u;
const STEPS = {{ steps }}u;
// A slot has half a step of each slice.
const SLOTS = {{ slots }}u;
const SLOT = SLICES * {{ row_blocks }}u * BLOCK_QUADS;
const ABSENT = 0xffffffffu;

// For each row of the tile, its row of the output and the bits of its factor.
var<workgroup> row_info: array<vec2<u32>, TILE_ROWS>;

// Returns where the `i`th quad of the first slot comes from.
fn input_start(tile: u32, i: u32) -> u32 {
    let row = output_row(tile, i / 8u % TILE_ROWS);
    let start = ((input_row(row) * {{ splits }}u + depth_split) * STEPS * SLICES + i / 8u / TILE_ROWS) * 16u + i % 8u;
    return select(ABSENT, start, row < {{ rows }});
}

// Past the end of the depth the input is zeros, so any weights will do.
fn group_of(step: u32, own: u32) -> u32 {
    return min(4u * SLICES * (depth_split * STEPS + step) + own, GROUPS - 1u);
}

// Sixteen weights as pairs of f16.
alias Pairs = array<vec2<u32>, 4>;

// Dequantizes 16 bytes in f16. It first subtracts the byte that stands for about zero, so that f16
// loses no precision to cancellation.
fn widened(bytes: vec4<u32>, scale: f32, shift: f32, zero: f32) -> Pairs {
    let centre = pack2x16float(vec2(1024.0 + zero));
    let gain = pack2x16float(vec2(scale));
    let rest = pack2x16float(vec2(fma(zero, scale, -shift)));
    return Pairs(
        {% for i in range(4) %}
        vec2(native_widen(bytes[{{ i }}], 0u, centre, gain, rest), native_widen(bytes[{{ i }}], 1u, centre, gain, rest)),
        {% endfor %}
    );
}

{% for format in formats %}
{% for h, half in [[0, "low"], [1, "high"]] %}
fn pairs_{{ format.name }}_{{ h }}(packed: Packed_{{ format.name }}, group: u32) -> Pairs {
    {% if not format.quantized %}
    let w = floats_{{ format.name }}(packed, group).quads;
    return Pairs({% for i in range(4 * h, 4 * h + 4) %}vec2(pack2x16float(w[{{ i }}].xy), pack2x16float(w[{{ i }}].zw)), {% endfor %});
    {% else %}
    let w = decode_{{ format.name }}(packed, group);
    let scale = w.scale[{{ h }}];
    {% if format.signed %}
    return widened(w.{{ half }} ^ vec4(0x80808080u), scale, 128.0 * scale, 128.0);
    {% else %}
    return widened(w.{{ half }}, scale, w.shift[{{ h }}], round(min(max(w.shift[{{ h }}] / scale, 0.0), 255.0)));
    {% endif %}
    {% endif %}
}
{% endfor %}
{% endfor %}

{% macro copy(half) %}
    if {{ half }} < 2u * STEPS {
        let to = {{ half }} % SLOTS * SLOT + swizzled(thread);
        let offset = {{ half }} / 2u * 16u * SLICES + {{ half }} % 2u * 8u;
        {% for iteration in iterations %}
        native_copy_0(to + {{ iteration }}u * THREADS, start_{{ iteration }} + offset, start_{{ iteration }} != ABSENT);
        {% endfor %}
    }
    native_commit_copies();
{% endmacro %}

{% for segment in segments %}
{% set s, gated, format = loop.index0, segment.weights | length == 2, segment.weights[0].format.name %}
{% macro load(u, step) %}
    {% for side in range(2) %}
    next_{{ u }}_{{ side }} = weights_{{ s }}_{{ side if gated else 0 }}(column_{{ side }}, group_of({{ step }}, own));
    {% endfor %}
{% endmacro %}
{% macro multiply(live) %}
    for (var step = 0u; step < STEPS; step += {{ ahead }}u) {
        {% for u in range(ahead) %}
        {% for side in range(2) %}
        let packed_{{ u }}_{{ side }} = next_{{ u }}_{{ side }};
        {% endfor %}
        {% for h in range(2) %}
        {
            let half = 2u * step + {{ 2 * u + h }}u;
            if decodes_late { native_await_copies(SLOTS - 3u); }
            {% for side in range(2) %}
            let w_{{ side }} = pairs_{{ format }}_{{ h }}(packed_{{ u }}_{{ side }}, group_of(step + {{ u }}u, own));
            {% endfor %}
            {% for k in range(4) %}
            left_{{ h }}[{{ k }}] = vec4(w_0[{{ k }}], w_1[{{ k }}]).xzyw;
            {% endfor %}
            native_pin_left(&left_{{ h }});
            if !decodes_late { native_await_copies(SLOTS - 3u); }
            native_begin_products();
            {% for p in range(live) %}
            native_dot_rows(&sums_{{ p }}, &left_{{ h }}, half % SLOTS * SLOT + (slice * {{ row_blocks }}u + {{ p }}u) * BLOCK_QUADS, true);
            {% endfor %}
            native_commit_products();
{{ load(u, "step + " ~ (u + ahead) ~ "u") if h == 0 }}
            // Every team has passed the barrier, so it is done with the slot before the last.
{{ copy("(half + SLOTS - 2u)") }}
            native_await_products(1u);
        }
        {% endfor %}
        {% endfor %}
    }
    native_await_products(0u);
    {% for p in range(live) %}
    native_pin_sums(&sums_{{ p }});
    {% endfor %}
{% endmacro %}

fn project_{{ s }}(tile: u32, block: u32, thread: u32) {
    let slice = {{ "subgroupBroadcast(thread / " ~ 128 * teams ~ "u, 0u)" if slices > 1 else "0u" }};
    // Every other team decodes after the barrier, so that one multiplies while another decodes.
    let decodes_late = subgroupBroadcast(thread / 128u % 2u, 0u) == 1u;
    let member = thread % {{ 128 * teams }}u;
    let column = (block * {{ 4 * teams }}u + member / 32u) * {{ 8 if gated else 16 }}u + member % 32u / 4u;
    let column_0 = min(column, {{ segment.columns - 1 }}u);
    let column_1 = min(column + {{ 0 if gated else 8 }}u, {{ segment.columns - 1 }}u);
    let own = 4u * slice + thread % 4u;
    {% for u in range(ahead) %}
    var next_{{ u }}_0: Packed_{{ format }};
    var next_{{ u }}_1: Packed_{{ format }};
{{ load(u, u ~ "u") }}
    {% endfor %}
    {% for iteration in iterations %}
    let start_{{ iteration }} = input_start(tile, thread + {{ iteration }}u * THREADS);
    {% endfor %}
    {% for half in range(slots - 2) %}
{{ copy(half ~ "u") }}
    {% endfor %}
    if thread < TILE_ROWS {
        let row = output_row(tile, thread);
        row_info[thread] = vec2(row, bitcast<u32>({{ factors }}[input_row(row)]));
    }
    {% if codebook_words and segment.weights[0].format.codebook %}
    stage_codebook_{{ format }}(thread);
    workgroupBarrier();
    {% endif %}
    var left_0: Left;
    var left_1: Left;
    {% for p in range(row_blocks) %}
    var sums_{{ p }}: Sums;
    native_pin_sums(&sums_{{ p }});
    {% endfor %}

    {# An expert's last tile is seldom full, so it gets a loop for the blocks that have rows. #}
    {% for live in range(1 if experts else row_blocks, row_blocks + 1) %}
    {{ "else " if not loop.first }}{{ "if output_row(tile, " ~ 64 * live ~ "u) >= " ~ rows if not loop.last }} {
{{ multiply(live) }}
    }
    {% endfor %}

    {% if slices > 1 %}
    workgroupBarrier();
    {% for i in range(8 * row_blocks) %}
    if slice > 0u { staged[{{ i }}u * THREADS + thread] = bitcast<vec4<u32>>(sums_{{ i // 8 }}[{{ i % 8 }}]); }
    {% endfor %}
    workgroupBarrier();
    if slice > 0u { return; }
    {% for i in range(8 * row_blocks) %}
    {% for other in range(1, slices) %}
    sums_{{ i // 8 }}[{{ i % 8 }}] += bitcast<vec4<f32>>(staged[{{ i }}u * THREADS + {{ 128 * teams * other }}u + thread]);
    {% endfor %}
    {% endfor %}
    {% endif %}

    {% for js in range(8 * row_blocks) | batch(8 if row_blocks > 2 else 4) %}
    if row_info[{{ 8 * js[0] }}].x < {{ rows }} {
        {% for j in js %}
        {% for e in range(2) %}
        {% set n = j ~ "_" ~ e %}
        let info_{{ n }} = row_info[{{ 8 * j + e }}u + thread % 4u * 2u];
        let row_{{ n }} = info_{{ n }}.x;
        let products_{{ n }} = bitcast<f32>(info_{{ n }}.y) * sums_{{ j // 8 }}[{{ j % 8 }}].{{ ["xz", "yw"][e] }};
        let first_{{ n }} = value_{{ s }}(row_{{ n }}, column, products_{{ n }}.x, products_{{ n }}.y);
        {% if not gated %}
        let second_{{ n }} = value_{{ s }}(row_{{ n }}, column + 8u, products_{{ n }}.y, 0.0);
        {% endif %}
        {% endfor %}
        {% endfor %}
        {% for j in js %}
        {% for e in range(2) %}
        store_{{ s }}(row_{{ j }}_{{ e }}, column, first_{{ j }}_{{ e }});
        {% if not gated %}
        store_{{ s }}(row_{{ j }}_{{ e }}, column + 8u, second_{{ j }}_{{ e }});
        {% endif %}
        {% endfor %}
        {% endfor %}
    }
    {% endfor %}
}
{% endfor %}

{% include "lib/segments_main.wgsl" %}
