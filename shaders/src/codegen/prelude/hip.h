// AMD: RDNA in waves of 32, and CDNA and GCN in waves of 64.

#if defined(__GFX9__) || defined(__GFX8__)
#define WGSL_LANES 64u
#else
#define WGSL_LANES 32u
#endif

#define INPUT(T) const T* __restrict__
FUNCTION void wgsl_begin() {}
FUNCTION void wgsl_await_inputs() {}

typedef _Float16 f16;
WGSL_VECTORS(f16, h)

FUNCTION vec2h wgsl_halves(u32 word) { return wgsl_bitcast<vec2h>(word); }
FUNCTION u32 wgsl_pack2x16float(vec2f two) { return wgsl_bitcast<u32>(vec2h(f16(two.x), f16(two.y))); }

// The compiler uses its instructions for two f16 at once only on its own vectors.
typedef f16 wgsl_pair __attribute__((vector_size(4)));
typedef f16 wgsl_two_pairs __attribute__((vector_size(8)));
#define WGSL_IN_PAIRS(op) FUNCTION vec4h operator op(vec4h a, vec4h b) { \
    return wgsl_bitcast<vec4h>(wgsl_bitcast<wgsl_two_pairs>(a) op wgsl_bitcast<wgsl_two_pairs>(b)); \
}
WGSL_IN_PAIRS(+) WGSL_IN_PAIRS(-) WGSL_IN_PAIRS(*)

FUNCTION vec2h wgsl_fma(vec2h a, vec2h b, vec2h c) {
#if __has_builtin(__builtin_elementwise_fma)
    return wgsl_bitcast<vec2h>(__builtin_elementwise_fma(wgsl_bitcast<wgsl_pair>(a), wgsl_bitcast<wgsl_pair>(b), wgsl_bitcast<wgsl_pair>(c)));
#else
    return vec2h(__builtin_fmaf16(a.x, b.x, c.x), __builtin_fmaf16(a.y, b.y, c.y));
#endif
}

FUNCTION f32 wgsl_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }

#if defined(WGSL_NO_DOTS)
template <class Byte> FUNCTION u32 wgsl_dot_bytes(u32 a, u32 b, u32 sum) {
    for (u32 shift = 0; shift < 32; shift += 8) sum += u32(i32(Byte(a >> shift)) * i32(Byte(b >> shift)));
    return sum;
}
FUNCTION i32 wgsl_dot4_i8_add(u32 a, u32 b, i32 sum) { return wgsl_dot_bytes<signed char>(a, b, sum); }
FUNCTION u32 wgsl_dot4_u8_add(u32 a, u32 b, u32 sum) { return wgsl_dot_bytes<unsigned char>(a, b, sum); }
#else
FUNCTION i32 wgsl_dot4_i8_add(u32 a, u32 b, i32 sum) {
#if defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}
FUNCTION u32 wgsl_dot4_u8_add(u32 a, u32 b, u32 sum) { return __builtin_amdgcn_udot4(a, b, sum, false); }
#endif

FUNCTION u32 wgsl_lane() { return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0u)); }
FUNCTION u32 wgsl_from_lane(u32 word, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, word); }
FUNCTION u32 wgsl_from_lane_xor(u32 word, u32 mask) { return wgsl_from_lane(word, wgsl_lane() ^ mask); }
FUNCTION u64 wgsl_lanes_where(bool holds) { return __ballot(holds); }
FUNCTION void wgsl_subgroup_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#if !defined(__GFX10__)
// A lane has row `lane % 16` of A, that column of B and that column of the sums. On RDNA 3 it has
// the whole depth; elsewhere each 16 lanes have the next part of it.
#define WGSL_SUMS (256u / WGSL_LANES)
#define WGSL_SUMS_IN_PAIRS false
#if defined(__GFX11__)
#define WGSL_DEPTH 16u
FUNCTION u32 wgsl_sum_row(u32 i) { return 2 * i + wgsl_lane() / 16; }
#else
#define WGSL_DEPTH WGSL_SUMS
FUNCTION u32 wgsl_sum_row(u32 i) { return wgsl_lane() / 16 * WGSL_SUMS + i; }
#endif
FUNCTION u32 wgsl_sum_column(u32) { return wgsl_lane() % 16; }

typedef f16 wgsl_operands __attribute__((vector_size(2 * WGSL_DEPTH)));
typedef f32 wgsl_sums __attribute__((vector_size(4 * WGSL_SUMS)));
struct matrix_a { wgsl_operands at; };
struct matrix_b { wgsl_operands at; };
struct matrix_c { wgsl_sums at; };

// `along` says that depth is contiguous in memory.
FUNCTION wgsl_operands wgsl_load_operand(const f16* from, u32 stride, bool along) {
    typedef wgsl_operands in_memory __attribute__((aligned(WGSL_DEPTH == 4 ? 8 : 16), may_alias));
    const u32 line = wgsl_lane() % 16, depth = wgsl_lane() / 16 * WGSL_DEPTH % 16;
    if (along) return *(const in_memory*)&from[line * stride + depth];
    wgsl_operands own;
#pragma unroll
    for (u32 i = 0; i < WGSL_DEPTH; i++) own[i] = from[(depth + i) * stride + line];
    return own;
}

FUNCTION matrix_a wgsl_load_matrix_a(const f16* from, u32 stride, bool by_rows, bool) {
    return {wgsl_load_operand(from, stride, by_rows)};
}

FUNCTION matrix_b wgsl_load_matrix_b(const f16* from, u32 stride, bool by_rows, bool) {
    return {wgsl_load_operand(from, stride, !by_rows)};
}

FUNCTION matrix_c wgsl_multiply_add(matrix_a a, matrix_b b, matrix_c c) {
#if defined(__GFX11__)
    return {__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a.at, b.at, c.at)};
#elif defined(__GFX12__)
    return {__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a.at, b.at, c.at)};
#else
    return {__builtin_amdgcn_mfma_f32_16x16x16f16(a.at, b.at, c.at, 0, 0, 0)};
#endif
}
#endif
