{# Sorts rows into tiles that each have one expert. A tile is its expert and then its rows, with
   NONE where there is none. Threads race for tiles and places, but no result depends on either. #}
{% include "lib/header.wgsl" %}

const NONE = 0xffffffffu;
const EXPERTS = {{ experts }}u;
const TILE_ROWS = {{ tile_rows }}u;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> tiles_taken: atomic<u32>;
var<workgroup> first_tiles: array<u32, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let tiles = {{ rows }} / TILE_ROWS + min(EXPERTS, {{ rows }});
    for (var i = thread; i < tiles * (TILE_ROWS + 1u); i += THREADS) { {{ output }}[i] = NONE; }
    for (var expert = thread; expert < EXPERTS; expert += THREADS) { atomicStore(&counts[expert], 0u); }
    if thread == 0u { atomicStore(&tiles_taken, 0u); }
    storageBarrier();
    workgroupBarrier();
    for (var row = thread; row < {{ rows }}; row += THREADS) {
        atomicAdd(&counts[min({{ ids }}[row], EXPERTS - 1u)], 1u);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        first_tiles[expert] = atomicAdd(&tiles_taken, (atomicLoad(&counts[expert]) + TILE_ROWS - 1u) / TILE_ROWS);
    }
    workgroupBarrier();
    for (var row = thread; row < {{ rows }}; row += THREADS) {
        let expert = min({{ ids }}[row], EXPERTS - 1u);
        let place = atomicSub(&counts[expert], 1u) - 1u;
        let tile = (first_tiles[expert] + place / TILE_ROWS) * (TILE_ROWS + 1u);
        {{ output }}[tile + 1u + place % TILE_ROWS] = row;
        if place % TILE_ROWS == 0u { {{ output }}[tile] = expert; }
    }
}
