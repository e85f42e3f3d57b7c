{# Hopper's matrix instructions, which WGSL lacks. The printer takes each `native_` function from
   prelude/hopper.h; the bodies here only say which variables it uses.

   A team is 128 threads, and multiplies blocks of 64 by 64. With `line = thread / 32 * 16 +
   thread % 32 / 4` and `pair = thread % 4`, a thread holds of rows `line` and `line + 8` the
   columns `8 * j + 2 * pair` and the next. The right operand is f16 in `staged`. #}

// How many workgroups must fit a multiprocessor's registers at once.
const RESIDENT = {{ resident }}u;
// The quads of a block in `staged`.
const BLOCK_QUADS = 512u;

// Element `j` has two columns of the first row, then of the second.
alias Sums = array<vec4<f32>, 8>;
// As `Sums`, with each two columns packed as f16: elements `2 * k` and `2 * k + 1` become `k`.
alias Left = array<vec4<u32>, 4>;

var<workgroup> staged: array<vec4<u32>, {{ staged_blocks }}u * BLOCK_QUADS>;

fn packed_left(a: vec4<f32>, b: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
}

// Returns where the `i`th quad of a block goes, in the swizzle that the matrix units expect.
fn swizzled(i: u32) -> u32 {
    return i ^ (i / 8u % 8u);
}

{% for source in copied %}
// Starts a copy, which belongs to the next commit.
fn native_copy_{{ loop.index0 }}(to: u32, start: u32, wanted: bool) { staged[to] = {{ source }}[start]; }
{% endfor %}
fn native_commit_copies() {}
// Waits for every thread's commits but the `later` last ones, of which there may be 3. It is a
// barrier of the workgroup, which different teams may reach at different calls.
fn native_await_copies(later: u32) {}

// `(1024 + byte - centre) * scale + rest` for the first or second pair of bytes, all in pairs of f16.
fn native_widen(bytes: u32, pair: u32, centre: u32, scale: u32, rest: u32) -> u32 { return 0u; }

// Products run beside other code. A pin keeps the compiler from moving a use of an operand
// across their beginning or their end.
fn native_pin_left(left: ptr<function, Left>) {}
fn native_pin_sums(sums: ptr<function, Sums>) {}
// Keeps an operand's registers up to here. NVRTC 13.0 may reuse those that only products read,
// though a loop comes back to them.
fn native_keep_left(left: ptr<function, Left>) {}
fn native_begin_products() {}
// Computes the dot products of the rows of `left` with the rows of the block that starts at that quad.
fn native_dot_rows(sums: ptr<function, Sums>, left: ptr<function, Left>, block: u32, adds: bool) { _ = staged[block]; }
// Adds the block's rows, weighted by each row of `left`.
fn native_mix_rows(sums: ptr<function, Sums>, left: ptr<function, Left>, block: u32) { _ = staged[block]; }
fn native_commit_products() {}
// Waits for all commits but the `later` last ones, of which there may be 1.
fn native_await_products(later: u32) {}
