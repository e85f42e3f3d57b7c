// WGSL's built-in functions, for CUDA and HIP.

// Each of these extends a function of scalars to vectors.
#define WGSL_CALL_1(i, f) f(a.i)
#define WGSL_CALL_2(i, f) f(a.i, b.i)
#define WGSL_CALL_3(i, f) f(a.i, b.i, c.i)
#define WGSL_CALL_WITH(i, f) f(a.i, rest...)
#define WGSL_OF_1(N, R, f) template <class T> FUNCTION vec<R, N> f(vec<T, N> a) { return WGSL_EACH_##N(R, WGSL_CALL_1, f); }
#define WGSL_OF_2(N, R, f) template <class T, class U> FUNCTION vec<R, N> f(vec<T, N> a, vec<U, N> b) { return WGSL_EACH_##N(R, WGSL_CALL_2, f); }
#define WGSL_OF_3(N, R, f) template <class T, class U> FUNCTION vec<R, N> f(vec<T, N> a, vec<T, N> b, vec<U, N> c) { return WGSL_EACH_##N(R, WGSL_CALL_3, f); }
#define WGSL_OF_1_WITH(N, R, f) template <class T, class... U> FUNCTION vec<R, N> f(vec<T, N> a, U... rest) { return WGSL_EACH_##N(R, WGSL_CALL_WITH, f); }
#define WGSL_UNARY(f) WGSL_SIZES(WGSL_OF_1, T, f)
#define WGSL_BINARY(f) WGSL_SIZES(WGSL_OF_2, T, f)
#define WGSL_TERNARY(f) WGSL_SIZES(WGSL_OF_3, T, f)

// Conversions. A float that an integer cannot hold gives the nearest that both can.
template <class T> FUNCTION f32 to_f32(T x) { return f32(x); }
template <class T> FUNCTION f16 to_f16(T x) { return f16(f32(x)); }
template <class T> FUNCTION bool to_bool(T x) { return f32(x) != 0.0f; }
template <class T> FUNCTION u32 to_u32(T x) { return u32(x); }
template <class T> FUNCTION i32 to_i32(T x) { return i32(x); }
FUNCTION u32 to_u32(f32 x) { return u32(fminf(fmaxf(x, 0.0f), 4294967040.0f)); }
FUNCTION i32 to_i32(f32 x) { return i32(fminf(fmaxf(x, -2147483648.0f), 2147483520.0f)); }
FUNCTION u32 to_u32(f16 x) { return to_u32(f32(x)); }
FUNCTION i32 to_i32(f16 x) { return to_i32(f32(x)); }

#define WGSL_CAST(N, R, letter) \
    template <class T> FUNCTION vec<R, N> to_vec##N##letter(vec<T, N> a) { return WGSL_EACH_##N(R, WGSL_CALL_1, to_##R); } \
    template <class T> FUNCTION vec<R, N> as_vec##N##letter(T a) { return wgsl_bitcast<vec<R, N>>(a); }
#define WGSL_CASTS(R, letter) WGSL_SIZES(WGSL_CAST, R, letter) template <class T> FUNCTION R as_##R(T a) { return wgsl_bitcast<R>(a); }
WGSL_CASTS(u32, u) WGSL_CASTS(i32, i) WGSL_CASTS(f32, f) WGSL_CASTS(f16, h) WGSL_CASTS(bool, b)

FUNCTION vec2h to_vec2h(vec2f a) { return wgsl_halves(wgsl_pack2x16float(a)); }
FUNCTION vec4h to_vec4h(vec4f a) { return as_vec4h(vec2u(wgsl_pack2x16float({a.x, a.y}), wgsl_pack2x16float({a.z, a.w}))); }
FUNCTION vec2f wgsl_unpack2x16float(u32 word) { return to_vec2f(wgsl_halves(word)); }
FUNCTION vec4u wgsl_unpack4xu8(u32 word) { return vec4u(word, word >> 8, word >> 16, word >> 24) & 255u; }
FUNCTION vec4i wgsl_unpack4xi8(u32 word) { return as_vec4i(vec4u(word << 24, word << 16, word << 8, word)) >> 24; }
FUNCTION u32 wgsl_pack4xu8(vec4u a) { return (a.x & 255) | (a.y & 255) << 8 | (a.z & 255) << 16 | a.w << 24; }
FUNCTION u32 wgsl_pack4xi8(vec4i a) { return wgsl_pack4xu8(as_vec4u(a)); }

// Integers wrap, shifts count modulo 32, and a division that has no answer divides by 1.
FUNCTION i32 wgsl_negate(i32 a) { return i32(0u - u32(a)); }
FUNCTION i32 wgsl_add(i32 a, i32 b) { return i32(u32(a) + u32(b)); }
FUNCTION i32 wgsl_subtract(i32 a, i32 b) { return i32(u32(a) - u32(b)); }
FUNCTION i32 wgsl_multiply(i32 a, i32 b) { return i32(u32(a) * u32(b)); }
template <class T> FUNCTION T wgsl_add(T a, T b) { return a + b; }
template <class T> FUNCTION T wgsl_multiply(T a, T b) { return a * b; }
FUNCTION u32 wgsl_divisor(u32, u32 b) { return b == 0 ? 1 : b; }
FUNCTION i32 wgsl_divisor(i32 a, i32 b) { return b == 0 || (b == -1 && u32(a) == 0x80000000u) ? 1 : b; }
#define WGSL_INTEGER(T) \
    FUNCTION T wgsl_divide(T a, T b) { return a / wgsl_divisor(a, b); } \
    FUNCTION T wgsl_modulo(T a, T b) { return a % wgsl_divisor(a, b); } \
    FUNCTION T wgsl_shift_left(T a, u32 b) { return T(u32(a) << (b & 31)); } \
    FUNCTION T wgsl_shift_right(T a, u32 b) { return a >> (b & 31); } \
    FUNCTION T wgsl_min(T a, T b) { return a < b ? a : b; } \
    FUNCTION T wgsl_max(T a, T b) { return a < b ? b : a; } \
    FUNCTION T wgsl_count_one_bits(T a) { return __popc(a); } \
    FUNCTION T wgsl_reverse_bits(T a) { return __brev(a); } \
    FUNCTION T wgsl_count_leading_zeros(T a) { return __clz(a); } \
    FUNCTION T wgsl_count_trailing_zeros(T a) { return __clz(__brev(a)); } \
    FUNCTION T wgsl_first_leading_bit(T a) { return 31 - __clz(a > 0 || a == 0 ? a : ~a); } \
    FUNCTION T wgsl_first_trailing_bit(T a) { return a == 0 ? ~0 : __clz(__brev(a)); } \
    FUNCTION T wgsl_extract_bits(T a, u32 offset, u32 count) { \
        if (offset >= 32 || count == 0) return 0; \
        count = wgsl_min(count, 32 - offset); \
        return T(u32(a) << (32 - offset - count)) >> (32 - count); \
    } \
    FUNCTION T wgsl_insert_bits(T a, T bits, u32 offset, u32 count) { \
        if (offset >= 32 || count == 0) return a; \
        const u32 mask = ~0u >> (32 - wgsl_min(count, 32u)) << offset; \
        return (a & ~mask) | (u32(bits) << offset & mask); \
    } \
    FUNCTION T wgsl_atomic_load(const T* at) { return *(const volatile T*)at; } \
    FUNCTION void wgsl_atomic_store(T* at, T x) { *(volatile T*)at = x; } \
    FUNCTION T wgsl_atomic_add(T* at, T x) { return atomicAdd(at, x); } \
    FUNCTION T wgsl_atomic_subtract(T* at, T x) { return atomicAdd(at, T(0u - u32(x))); } \
    FUNCTION T wgsl_atomic_and(T* at, T x) { return atomicAnd(at, x); } \
    FUNCTION T wgsl_atomic_inclusive_or(T* at, T x) { return atomicOr(at, x); } \
    FUNCTION T wgsl_atomic_exclusive_or(T* at, T x) { return atomicXor(at, x); } \
    FUNCTION T wgsl_atomic_min(T* at, T x) { return atomicMin(at, x); } \
    FUNCTION T wgsl_atomic_max(T* at, T x) { return atomicMax(at, x); } \
    FUNCTION T wgsl_atomic_exchange(T* at, T x) { return atomicExch(at, x); }
WGSL_INTEGER(u32) WGSL_INTEGER(i32)
FUNCTION u32 wgsl_abs(u32 a) { return a; }
FUNCTION i32 wgsl_abs(i32 a) { return a < 0 ? wgsl_negate(a) : a; }
FUNCTION i32 wgsl_sign(i32 a) { return (a > 0) - (a < 0); }
FUNCTION i32 wgsl_dot4_i8(u32 a, u32 b) { return wgsl_dot4_i8_add(a, b, 0); }
FUNCTION u32 wgsl_dot4_u8(u32 a, u32 b) { return wgsl_dot4_u8_add(a, b, 0); }
WGSL_UNARY(wgsl_negate) WGSL_UNARY(wgsl_count_one_bits) WGSL_UNARY(wgsl_reverse_bits)
WGSL_UNARY(wgsl_count_leading_zeros) WGSL_UNARY(wgsl_count_trailing_zeros)
WGSL_UNARY(wgsl_first_leading_bit) WGSL_UNARY(wgsl_first_trailing_bit)
WGSL_SIZES(WGSL_OF_1_WITH, T, wgsl_extract_bits)
#define WGSL_SAME_2(N, R, f) template <class T> FUNCTION vec<R, N> f(vec<T, N> a, vec<T, N> b) { return WGSL_EACH_##N(R, WGSL_CALL_2, f); }
WGSL_SIZES(WGSL_SAME_2, T, wgsl_add) WGSL_SIZES(WGSL_SAME_2, T, wgsl_multiply)
WGSL_BINARY(wgsl_subtract) WGSL_BINARY(wgsl_divide) WGSL_BINARY(wgsl_shift_left) WGSL_BINARY(wgsl_shift_right)

// Floats. f16 is computed in f32.
#define WGSL_FLOAT_1(f, result) \
    FUNCTION f32 f(f32 a) { return result; } \
    FUNCTION f16 f(f16 a) { return f16(f(f32(a))); } WGSL_UNARY(f)
#define WGSL_FLOAT_2(f, result) \
    FUNCTION f32 f(f32 a, f32 b) { return result; } \
    FUNCTION f16 f(f16 a, f16 b) { return f16(f(f32(a), f32(b))); } WGSL_BINARY(f)
WGSL_FLOAT_1(wgsl_abs, fabsf(a)) WGSL_FLOAT_1(wgsl_sign, f32((a > 0) - (a < 0)))
WGSL_FLOAT_1(wgsl_ceil, ceilf(a)) WGSL_FLOAT_1(wgsl_floor, floorf(a)) WGSL_FLOAT_1(wgsl_fract, a - floorf(a))
WGSL_FLOAT_1(wgsl_round, rintf(a)) WGSL_FLOAT_1(wgsl_trunc, truncf(a))
WGSL_FLOAT_1(wgsl_saturate, fminf(fmaxf(a, 0.0f), 1.0f)) WGSL_FLOAT_1(wgsl_quantize_to_f16, f32(f16(a)))
WGSL_FLOAT_1(wgsl_cos, cosf(a)) WGSL_FLOAT_1(wgsl_sin, sinf(a)) WGSL_FLOAT_1(wgsl_tanh, tanhf(a))
WGSL_FLOAT_1(wgsl_exp, wgsl_exp2(1.442695041f * a)) WGSL_FLOAT_1(wgsl_log, logf(a)) WGSL_FLOAT_1(wgsl_log2, log2f(a))
WGSL_FLOAT_1(wgsl_sqrt, sqrtf(a)) WGSL_FLOAT_1(wgsl_inverse_sqrt, rsqrtf(a))
WGSL_FLOAT_2(wgsl_min, fminf(a, b)) WGSL_FLOAT_2(wgsl_max, fmaxf(a, b))
WGSL_FLOAT_2(wgsl_pow, powf(a, b)) WGSL_FLOAT_2(wgsl_modulo, a - b * truncf(a / b))
FUNCTION f16 wgsl_exp2(f16 a) { return f16(wgsl_exp2(f32(a))); }
FUNCTION f32 wgsl_fma(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
FUNCTION f16 wgsl_fma(f16 a, f16 b, f16 c) { return wgsl_fma(vec2h(a), vec2h(b), vec2h(c)).x; }
FUNCTION vec4h wgsl_fma(vec4h a, vec4h b, vec4h c) {
    const vec2h low = wgsl_fma(vec2h(a.x, a.y), vec2h(b.x, b.y), vec2h(c.x, c.y));
    const vec2h high = wgsl_fma(vec2h(a.z, a.w), vec2h(b.z, b.w), vec2h(c.z, c.w));
    return vec4h(low.x, low.y, high.x, high.y);
}
WGSL_UNARY(wgsl_exp2) WGSL_TERNARY(wgsl_fma)

template <class T> FUNCTION T wgsl_clamp(T a, T low, T high) { return wgsl_min(wgsl_max(a, low), high); }
template <class T> FUNCTION T wgsl_select(T no, T yes, bool which) { return which ? yes : no; }
#define WGSL_SELECT_WHOLE(i, f) f(a.i, b.i, which)
#define WGSL_SELECT(N, R, f) template <class T> FUNCTION vec<R, N> f(vec<T, N> a, vec<T, N> b, bool which) { return WGSL_EACH_##N(R, WGSL_SELECT_WHOLE, f); }
WGSL_SIZES(WGSL_SELECT, T, wgsl_select) WGSL_TERNARY(wgsl_select)

// Selects a component without taking an address, which would move the vector out of the registers.
template <class T> FUNCTION T wgsl_component(vec<T, 2> a, u32 i) { return wgsl_select(a.x, a.y, i != 0); }
template <class T> FUNCTION T wgsl_component(vec<T, 3> a, u32 i) { return wgsl_select(wgsl_select(a.x, a.y, i != 0), a.z, i >= 2); }
template <class T> FUNCTION T wgsl_component(vec<T, 4> a, u32 i) {
    return wgsl_select(wgsl_select(a.x, a.y, i % 2 != 0), wgsl_select(a.z, a.w, i % 2 != 0), i >= 2);
}

template <class T> FUNCTION T wgsl_sum(vec<T, 2> a) { return wgsl_add(a.x, a.y); }
template <class T> FUNCTION T wgsl_sum(vec<T, 3> a) { return wgsl_add(wgsl_add(a.x, a.y), a.z); }
template <class T> FUNCTION T wgsl_sum(vec<T, 4> a) { return wgsl_add(wgsl_add(a.x, a.y), wgsl_add(a.z, a.w)); }
template <class T, int N> FUNCTION T wgsl_dot(vec<T, N> a, vec<T, N> b) { return wgsl_sum(wgsl_multiply(a, b)); }
FUNCTION bool wgsl_any(bool a) { return a; }
template <int N> FUNCTION bool wgsl_any(vec<bool, N> a) { return wgsl_sum(a); }
template <class T> FUNCTION bool wgsl_all(T a) { return !wgsl_any(!a); }

// The built-in values that locate a thread. Each function is given the size of the workgroup.
FUNCTION vec3u wgsl_workgroup_id(u32, u32, u32) { return vec3u(blockIdx.x, blockIdx.y, blockIdx.z); }
FUNCTION vec3u wgsl_num_workgroups(u32, u32, u32) { return vec3u(gridDim.x, gridDim.y, gridDim.z); }
FUNCTION vec3u wgsl_local_invocation_id(u32 x, u32 y, u32 z) {
    const vec3u id(threadIdx.x, y > 1 ? u32(threadIdx.y) : 0, z > 1 ? u32(threadIdx.z) : 0);
    __builtin_assume(id.x < x);
    return id;
}
FUNCTION vec3u wgsl_global_invocation_id(u32 x, u32 y, u32 z) {
    return wgsl_workgroup_id(x, y, z) * vec3u(x, y, z) + wgsl_local_invocation_id(x, y, z);
}
FUNCTION u32 wgsl_local_invocation_index(u32 x, u32 y, u32 z) { return wgsl_dot(wgsl_local_invocation_id(x, y, z), vec3u(1, x, x * y)); }
FUNCTION u32 wgsl_subgroup_size(u32, u32, u32) { return WGSL_LANES; }
FUNCTION u32 wgsl_num_subgroups(u32 x, u32 y, u32 z) { return (x * y * z + WGSL_LANES - 1) / WGSL_LANES; }
FUNCTION u32 wgsl_subgroup_id(u32 x, u32 y, u32 z) { return wgsl_local_invocation_index(x, y, z) / WGSL_LANES; }
FUNCTION u32 wgsl_subgroup_invocation_id(u32 x, u32 y, u32 z) { return wgsl_local_invocation_index(x, y, z) % WGSL_LANES; }

FUNCTION void wgsl_workgroup_barrier() { __syncthreads(); }
FUNCTION void wgsl_storage_barrier() { __syncthreads(); }

// Subgroups.
#define WGSL_SHUFFLE(f, word_from) \
    template <class T> FUNCTION T f(T a, u32 i) { return wgsl_bitcast<T>(word_from(wgsl_bitcast<u32>(a), i)); } \
    FUNCTION f16 f(f16 a, u32 i) { return f16(f(f32(a), i)); } \
    WGSL_SIZES(WGSL_SHUFFLE_EACH, T, f)
#define WGSL_CALL_LANE(c, f) f(a.c, i)
#define WGSL_SHUFFLE_EACH(N, R, f) template <class T> FUNCTION vec<R, N> f(vec<T, N> a, u32 i) { return WGSL_EACH_##N(R, WGSL_CALL_LANE, f); }
WGSL_SHUFFLE(wgsl_subgroup_shuffle, wgsl_from_lane) WGSL_SHUFFLE(wgsl_subgroup_shuffle_xor, wgsl_from_lane_xor)
template <class T> FUNCTION T wgsl_subgroup_shuffle_up(T a, u32 by) { return wgsl_subgroup_shuffle(a, wgsl_lane() - by); }
template <class T> FUNCTION T wgsl_subgroup_shuffle_down(T a, u32 by) { return wgsl_subgroup_shuffle(a, wgsl_lane() + by); }
FUNCTION vec4u wgsl_subgroup_ballot(bool a) { const u64 lanes = wgsl_lanes_where(a); return vec4u(u32(lanes), u32(lanes >> 32), 0, 0); }
FUNCTION bool wgsl_subgroup_any(bool a) { return wgsl_lanes_where(a) != 0; }
FUNCTION bool wgsl_subgroup_all(bool a) { return wgsl_lanes_where(!a) == 0; }

#define WGSL_REDUCE(name, joined) \
    template <class T> FUNCTION T wgsl_subgroup_##name(T a) { \
        _Pragma("unroll") for (u32 i = 1; i < WGSL_LANES; i *= 2) { const T b = wgsl_subgroup_shuffle_xor(a, i); a = joined; } \
        return a; \
    }
#define WGSL_SCAN(name, join, unit) WGSL_REDUCE(name, join(a, b)) \
    template <class T> FUNCTION T wgsl_subgroup_inclusive_##name(T a) { \
        _Pragma("unroll") for (u32 i = 1; i < WGSL_LANES; i *= 2) a = wgsl_select(a, join(a, wgsl_subgroup_shuffle_up(a, i)), wgsl_lane() >= i); \
        return a; \
    } \
    template <class T> FUNCTION T wgsl_subgroup_exclusive_##name(T a) { \
        return wgsl_select(T(unit), wgsl_subgroup_shuffle_up(wgsl_subgroup_inclusive_##name(a), 1), wgsl_lane() > 0); \
    }
WGSL_SCAN(add, wgsl_add, 0) WGSL_SCAN(mul, wgsl_multiply, 1)
WGSL_REDUCE(min, wgsl_min(a, b)) WGSL_REDUCE(max, wgsl_max(a, b))
WGSL_REDUCE(and, a & b) WGSL_REDUCE(or, a | b) WGSL_REDUCE(xor, a ^ b)

#ifdef WGSL_SUMS
#define WGSL_EACH_SUM(step) _Pragma("unroll") for (u32 i = 0; i < WGSL_SUMS; i += step)

FUNCTION u32 wgsl_sum_place(u32 i, u32 stride, bool by_rows) {
    return by_rows ? wgsl_sum_row(i) * stride + wgsl_sum_column(i) : wgsl_sum_column(i) * stride + wgsl_sum_row(i);
}

FUNCTION matrix_c wgsl_load_matrix_c(const f32* from, u32 stride, bool by_rows, bool) {
    matrix_c c;
    WGSL_EACH_SUM(1) c.at[i] = from[wgsl_sum_place(i, stride, by_rows)];
    return c;
}

FUNCTION void wgsl_store_matrix_c(matrix_c c, f32* to, u32 stride, bool by_rows, bool) {
    if (WGSL_SUMS_IN_PAIRS && by_rows) {
        WGSL_EACH_SUM(2) *(vec2f*)&to[wgsl_sum_place(i, stride, true)] = vec2f(c.at[i], c.at[i + 1]);
    } else {
        WGSL_EACH_SUM(1) to[wgsl_sum_place(i, stride, by_rows)] = c.at[i];
    }
}

FUNCTION matrix_c operator+(matrix_c a, matrix_c b) { WGSL_EACH_SUM(1) a.at[i] += b.at[i]; return a; }
FUNCTION matrix_c operator-(matrix_c a, matrix_c b) { WGSL_EACH_SUM(1) a.at[i] -= b.at[i]; return a; }
FUNCTION matrix_c operator*(matrix_c a, f32 b) { WGSL_EACH_SUM(1) a.at[i] *= b; return a; }
FUNCTION matrix_c operator*(f32 a, matrix_c b) { return b * a; }
#endif
