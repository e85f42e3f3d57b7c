{# Sorts rows into tiles that each have one expert. A tile is its expert and then its rows, with
   NONE where there is none. Threads race for tiles and places, but no result depends on either.

   With `slots`, an expert that has no slot gets no tile. #}
{% include "lib/header.wgsl" %}

const NONE = 0xffffffffu;
const EXPERTS = {{ experts }}u;
const TILE_ROWS = {{ tile_rows }}u;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> tiles_taken: atomic<u32>;
var<workgroup> first_tiles: array<u32, EXPERTS>;

{# Runs `caller` on each of the thread's rows and its expert. There is only one workgroup, so it
   keeps several loads in flight. #}
{% macro for_each_row() %}
    for (var first = thread; first < {{ rows }}; first += 8u * THREADS) {
        {% for i in range(8) %}
        let id_{{ i }} = {{ ids }}[min(first + {{ i }}u * THREADS, {{ rows }} - 1u)];
        {% endfor %}
        {% for i in range(8) %}
        if first + {{ i }}u * THREADS < {{ rows }} {
            {{ caller("first + " ~ i ~ "u * THREADS", "min(id_" ~ i ~ ", EXPERTS - 1u)") }}
        }
        {% endfor %}
    }
{% endmacro %}

fn place_row(row: u32, expert: u32) {
    if first_tiles[expert] == NONE { return; }
    let place = atomicSub(&counts[expert], 1u) - 1u;
    let tile = (first_tiles[expert] + place / TILE_ROWS) * (TILE_ROWS + 1u);
    {{ output }}[tile + 1u + place % TILE_ROWS] = row;
    if place % TILE_ROWS == 0u { {{ output }}[tile] = expert; }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let tiles = {{ rows }} / TILE_ROWS + min({{ stack_len }}u, {{ rows }});
    for (var tile = thread; tile < tiles; tile += THREADS) { {{ output }}[tile * (TILE_ROWS + 1u)] = NONE; }
    for (var expert = thread; expert < EXPERTS; expert += THREADS) { atomicStore(&counts[expert], 0u); }
    if thread == 0u { atomicStore(&tiles_taken, 0u); }
    workgroupBarrier();
    {% call(row, expert) for_each_row() %}atomicAdd(&counts[{{ expert }}], 1u);{% endcall %}
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var count = (atomicLoad(&counts[expert]) + TILE_ROWS - 1u) / TILE_ROWS;
        {% if slots %}
        if {{ slots }}[expert] >= {{ stack_len }}u { count = 0u; }
        {% endif %}
        let first = atomicAdd(&tiles_taken, count);
        // The tiles run out only if several experts have the same slot.
        first_tiles[expert] = select(NONE, first, count > 0u && first + count <= tiles);
    }
    workgroupBarrier();
    let taken = min(atomicLoad(&tiles_taken), tiles);
    for (var i = thread; i < taken * TILE_ROWS; i += THREADS) { {{ output }}[i + i / TILE_ROWS + 1u] = NONE; }
    storageBarrier();
    workgroupBarrier();
    {% call(row, expert) for_each_row() %}place_row({{ row }}, {{ expert }});{% endcall %}
}
