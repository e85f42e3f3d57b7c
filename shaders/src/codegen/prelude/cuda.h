// NVIDIA, sm_75 and later. NVRTC has no headers of its own, so f16 and matrices are inline PTX.

#define WGSL_LANES 32u
#define WORKGROUP_SLICE(T, name, offset) T* const name = (T*)(wgsl_workgroup_memory + offset)
extern __shared__ __attribute__((aligned(16))) char wgsl_workgroup_memory[];

#if __CUDA_ARCH__ >= 900
// The compiler would move loads through a const restrict pointer across the wait, either way.
#define INPUT(T) const T*
FUNCTION void wgsl_begin() { asm volatile("griddepcontrol.launch_dependents;"); }
FUNCTION void wgsl_await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Starts to load the first `bytes` of a buffer into the L2 cache, in pieces that the first workgroups share.
FUNCTION void wgsl_prefetch(const void* buffer, u32 bytes) {
    const u32 PIECE = 8192, WORKGROUPS = 128;
    if (bytes == 0) return;
    const u32 workgroup = blockIdx.y * gridDim.x + blockIdx.x, workgroups = min(gridDim.x * gridDim.y, WORKGROUPS);
    if (workgroup >= workgroups || threadIdx.x >= 32) return;
#pragma unroll 1
    for (u32 at = (threadIdx.x * workgroups + workgroup) * PIECE; at < bytes; at += 32 * workgroups * PIECE) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
            :: "l"(__cvta_generic_to_global(buffer) + at), "r"(min(bytes - at, PIECE)));
    }
}
#else
#define INPUT(T) const T* __restrict__
FUNCTION void wgsl_begin() {}
FUNCTION void wgsl_await_inputs() {}
FUNCTION void wgsl_prefetch(const void*, u32) {}
#endif

struct f16 {
    u16 bits;
    f16() = default;
    METHOD explicit f16(f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    METHOD explicit operator f32() const { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
WGSL_VECTORS(f16, h)

#define WGSL_BY_F32(R, op) FUNCTION R operator op(f16 a, f16 b) { return R(f32(a) op f32(b)); }
WGSL_BY_F32(f16, +) WGSL_BY_F32(f16, -) WGSL_BY_F32(f16, *) WGSL_BY_F32(f16, /) WGSL_BY_F32(bool, ==)
WGSL_BY_F32(bool, !=) WGSL_BY_F32(bool, <) WGSL_BY_F32(bool, <=) WGSL_BY_F32(bool, >) WGSL_BY_F32(bool, >=)
FUNCTION f16 operator-(f16 a) { a.bits ^= 0x8000; return a; }

FUNCTION u32 wgsl_word(f16 low, f16 high) {
    u32 word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low.bits), "h"(high.bits));
    return word;
}

FUNCTION vec2h wgsl_halves(u32 word) {
    vec2h two;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(two.x.bits), "=h"(two.y.bits) : "r"(word));
    return two;
}

#define WGSL_IN_PAIRS(op, instruction) \
    FUNCTION vec2h operator op(vec2h a, vec2h b) { \
        u32 word; \
        asm(instruction " %0, %1, %2;" : "=r"(word) : "r"(wgsl_word(a.x, a.y)), "r"(wgsl_word(b.x, b.y))); \
        return wgsl_halves(word); \
    } \
    FUNCTION vec4h operator op(vec4h a, vec4h b) { \
        const vec2h low = vec2h(a.x, a.y) op vec2h(b.x, b.y), high = vec2h(a.z, a.w) op vec2h(b.z, b.w); \
        return vec4h(low.x, low.y, high.x, high.y); \
    }
WGSL_IN_PAIRS(+, "add.rn.f16x2") WGSL_IN_PAIRS(-, "sub.rn.f16x2") WGSL_IN_PAIRS(*, "mul.rn.f16x2")

FUNCTION vec2h wgsl_fma(vec2h a, vec2h b, vec2h c) {
    u32 word;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word)
        : "r"(wgsl_word(a.x, a.y)), "r"(wgsl_word(b.x, b.y)), "r"(wgsl_word(c.x, c.y)));
    return wgsl_halves(word);
}

FUNCTION u32 wgsl_pack2x16float(vec2f two) {
#if __CUDA_ARCH__ >= 800
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(two.y), "f"(two.x));
    return word;
#else
    return wgsl_word(f16(two.x), f16(two.y));
#endif
}

FUNCTION f32 wgsl_exp2(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

FUNCTION i32 wgsl_dot4_i8_add(u32 a, u32 b, i32 sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

FUNCTION u32 wgsl_dot4_u8_add(u32 a, u32 b, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

FUNCTION u32 wgsl_lane() { u32 lane; asm("mov.u32 %0, %%laneid;" : "=r"(lane)); return lane; }
FUNCTION u32 wgsl_from_lane(u32 word, u32 lane) { return __shfl_sync(~0u, word, lane); }
FUNCTION u32 wgsl_from_lane_xor(u32 word, u32 mask) { return __shfl_xor_sync(~0u, word, mask); }
FUNCTION u64 wgsl_lanes_where(bool holds) { return __ballot_sync(~0u, holds); }
FUNCTION void wgsl_subgroup_barrier() { __syncwarp(); }

// A 16x16 matrix is four 8x8 quarters. In each, a lane has two neighbours of row `lane / 4`.
// B is held transposed, and the quarters are in the order that `mma` takes them.
struct matrix_a { u32 at[4]; };
struct matrix_b { u32 at[4]; };
struct matrix_c { f32 at[8]; };

// `along` says that depth is contiguous in memory. `deep` is the bit of a quarter's number that
// selects its depth.
template <class M> FUNCTION M wgsl_load_operand(const f16* from, u32 stride, bool along, u32 deep, bool in_workgroup) {
    M m;
    const u32 lane = wgsl_lane();
    if (in_workgroup) {
        const u32 depth = lane / 8 & deep ? 8 : 0, line = lane / 8 & (3 - deep) ? 8 : 0;
        const u32 own = along ? (line + lane % 8) * stride + depth : (depth + lane % 8) * stride + line;
        const u32 at = (u32)__cvta_generic_to_shared(from) + 2 * own;
#define WGSL_LDMATRIX(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
        : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3]) : "r"(at) : "memory")
        if (along) WGSL_LDMATRIX(""); else WGSL_LDMATRIX(".trans");
        return m;
    }
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        const u32 depth = (i & deep ? 8 : 0) + lane % 4 * 2, line = (i & (3 - deep) ? 8 : 0) + lane / 4;
        m.at[i] = along ? *(const u32*)&from[line * stride + depth]
                        : wgsl_word(from[depth * stride + line], from[(depth + 1) * stride + line]);
    }
    return m;
}

FUNCTION matrix_a wgsl_load_matrix_a(const f16* from, u32 stride, bool by_rows, bool in_workgroup) {
    return wgsl_load_operand<matrix_a>(from, stride, by_rows, 2, in_workgroup);
}

FUNCTION matrix_b wgsl_load_matrix_b(const f16* from, u32 stride, bool by_rows, bool in_workgroup) {
    return wgsl_load_operand<matrix_b>(from, stride, !by_rows, 1, in_workgroup);
}

#define WGSL_SUMS 8u
#define WGSL_SUMS_IN_PAIRS true
FUNCTION u32 wgsl_sum_row(u32 i) { return wgsl_lane() / 4 + i / 2 % 2 * 8; }
FUNCTION u32 wgsl_sum_column(u32 i) { return wgsl_lane() % 4 * 2 + i % 2 + i / 4 * 8; }

// Adds the product of a 16x16 and a 16x8 matrix to four sums of each lane.
FUNCTION void wgsl_mma(f32* sums, const u32* a, const u32* b) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
    for (u32 k = 0; k < 2; k++) {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
    }
#endif
}

FUNCTION matrix_c wgsl_multiply_add(matrix_a a, matrix_b b, matrix_c c) {
    wgsl_mma(c.at, a.at, b.at);
    wgsl_mma(c.at + 4, a.at, b.at + 2);
    return c;
}

// The functions of lib/ptx.wgsl.

FUNCTION u32 native_permute(u32 low, u32 high, u32 selectors) {
    u32 word;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selectors));
    return word;
}

FUNCTION vec4f native_multiply_add(vec4u left, vec2u right, vec4f sums, u32 lane) {
    wgsl_mma((f32*)&sums, (const u32*)&left, (const u32*)&right);
    return sums;
}
