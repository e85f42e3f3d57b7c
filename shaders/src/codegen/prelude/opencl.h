// Intel GPUs, in OpenCL C 3.0 with clang's overloading. WGSL_LANES is the subgroup size to ask for.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL FP_CONTRACT OFF

#define FUNCTION static inline __attribute__((always_inline))
#define WGSL_OVERLOAD FUNCTION __attribute__((overloadable))
#define KERNEL(x, y, z) \
    kernel __attribute__((reqd_work_group_size(x, y, z), intel_reqd_sub_group_size(WGSL_LANES)))
#define CONSTANT static constant
#define STORAGE global
#define WORKGROUP local
#define WORKGROUP_ARRAY(T, name, len) local T name[len] __attribute__((aligned(16)))
#define INPUT(T) global const T* restrict
#define OUTPUT(T) global T* restrict
#define UPDATED(T) global T*
#define MAKE(T, ...) ((T){__VA_ARGS__})
#define ZERO(T) ((T){})

// A vector of bools is what comparisons give: integers, of which any but 0 is true.
typedef uint u32; typedef int i32; typedef float f32; typedef half f16;
#define WGSL_VECTORS(T, letter) typedef T##2 vec2##letter; typedef T##3 vec3##letter; typedef T##4 vec4##letter;
WGSL_VECTORS(uint, u) WGSL_VECTORS(int, i) WGSL_VECTORS(float, f) WGSL_VECTORS(half, h) WGSL_VECTORS(int, b)
#define vec2u(...) ((uint2)(__VA_ARGS__))
#define vec3u(...) ((uint3)(__VA_ARGS__))
#define vec4u(...) ((uint4)(__VA_ARGS__))
#define vec2i(...) ((int2)(__VA_ARGS__))
#define vec3i(...) ((int3)(__VA_ARGS__))
#define vec4i(...) ((int4)(__VA_ARGS__))
#define vec2f(...) ((float2)(__VA_ARGS__))
#define vec3f(...) ((float3)(__VA_ARGS__))
#define vec4f(...) ((float4)(__VA_ARGS__))
#define vec2h(...) ((half2)(__VA_ARGS__))
#define vec3h(...) ((half3)(__VA_ARGS__))
#define vec4h(...) ((half4)(__VA_ARGS__))
#define vec2b(...) ((int2)(__VA_ARGS__) != 0)
#define vec3b(...) ((int3)(__VA_ARGS__) != 0)
#define vec4b(...) ((int4)(__VA_ARGS__) != 0)

#define as_u32 as_uint
#define as_i32 as_int
#define as_f32 as_float
#define as_vec2u as_uint2
#define as_vec3u as_uint3
#define as_vec4u as_uint4
#define as_vec2i as_int2
#define as_vec3i as_int3
#define as_vec4i as_int4
#define as_vec2f as_float2
#define as_vec3f as_float3
#define as_vec4f as_float4
#define as_vec2h as_half2
#define as_vec4h as_half4

#define to_bool(x) ((x) != 0)
#define to_vec2b to_bool
#define to_vec3b to_bool
#define to_vec4b to_bool
#define to_f32 convert_float
#define to_vec2f convert_float2
#define to_vec3f convert_float3
#define to_vec4f convert_float4
#define to_f16 convert_half
#define to_vec2h convert_half2
#define to_vec3h convert_half3
#define to_vec4h convert_half4

// The functions that have a form for each vector size N, which is empty for scalars.
#define WGSL_SELECT(T, N) WGSL_OVERLOAD T##N wgsl_select(T##N no, T##N yes, int which) { return which ? yes : no; }
#define WGSL_INTEGER(T, N) WGSL_SELECT(T, N) \
    WGSL_OVERLOAD T##N wgsl_min(T##N a, T##N b) { return min(a, b); } \
    WGSL_OVERLOAD T##N wgsl_max(T##N a, T##N b) { return max(a, b); } \
    WGSL_OVERLOAD T##N wgsl_abs(T##N a) { return as_##T##N(abs(a)); } \
    WGSL_OVERLOAD T##N wgsl_divide(T##N a, T##N b) { return a / wgsl_divisor(a, b); } \
    WGSL_OVERLOAD T##N wgsl_modulo(T##N a, T##N b) { return a % wgsl_divisor(a, b); } \
    WGSL_OVERLOAD T##N wgsl_shift_left(T##N a, uint##N b) { return as_##T##N(as_uint##N(a) << b); } \
    WGSL_OVERLOAD T##N wgsl_count_one_bits(T##N a) { return popcount(a); } \
    WGSL_OVERLOAD T##N wgsl_count_leading_zeros(T##N a) { return clz(a); } \
    WGSL_OVERLOAD T##N wgsl_count_trailing_zeros(T##N a) { return ctz(a); } \
    WGSL_OVERLOAD T##N wgsl_first_leading_bit(T##N a) { return (T)31 - clz(a < (T)0 ? ~a : a); } \
    WGSL_OVERLOAD T##N wgsl_first_trailing_bit(T##N a) { return a == (T)0 ? ~a : ctz(a); } \
    WGSL_OVERLOAD T##N wgsl_extract_bits(T##N a, uint offset, uint count) { \
        if (offset >= 32 || count == 0) return 0; \
        count = min(count, 32 - offset); \
        return as_##T##N(as_uint##N(a) << (32 - offset - count)) >> (32 - count); \
    }
#define WGSL_FLOAT(T, N) WGSL_SELECT(T, N) \
    WGSL_OVERLOAD T##N wgsl_min(T##N a, T##N b) { return fmin(a, b); } \
    WGSL_OVERLOAD T##N wgsl_max(T##N a, T##N b) { return fmax(a, b); } \
    WGSL_OVERLOAD T##N wgsl_abs(T##N a) { return fabs(a); } \
    WGSL_OVERLOAD T##N wgsl_fract(T##N a) { return a - floor(a); } \
    WGSL_OVERLOAD T##N wgsl_saturate(T##N a) { return fmin(fmax(a, (T)0), (T)1); } \
    WGSL_OVERLOAD T##N wgsl_modulo(T##N a, T##N b) { return a - b * trunc(a / b); }
// Integers wrap, a division that has no answer divides by 1, and a float that an integer cannot
// hold gives the nearest that both can.
#define WGSL_SIZE(N, to_unsigned, to_signed) \
    WGSL_OVERLOAD uint##N wgsl_divisor(uint##N a, uint##N b) { return max(b, 1u); } \
    WGSL_OVERLOAD int##N wgsl_divisor(int##N a, int##N b) { return b == 0 || (b == -1 && a == INT_MIN) ? 1 : b; } \
    WGSL_OVERLOAD int##N wgsl_negate(int##N a) { return as_int##N(0u - as_uint##N(a)); } \
    WGSL_OVERLOAD int##N wgsl_add(int##N a, int##N b) { return as_int##N(as_uint##N(a) + as_uint##N(b)); } \
    WGSL_OVERLOAD int##N wgsl_subtract(int##N a, int##N b) { return as_int##N(as_uint##N(a) - as_uint##N(b)); } \
    WGSL_OVERLOAD int##N wgsl_multiply(int##N a, int##N b) { return as_int##N(as_uint##N(a) * as_uint##N(b)); } \
    WGSL_OVERLOAD uint##N to_unsigned(int##N a) { return as_uint##N(a); } \
    WGSL_OVERLOAD uint##N to_unsigned(uint##N a) { return a; } \
    WGSL_OVERLOAD uint##N to_unsigned(float##N a) { return convert_uint##N(fmin(fmax(a, 0.0f), 4294967040.0f)); } \
    WGSL_OVERLOAD int##N to_signed(uint##N a) { return as_int##N(a); } \
    WGSL_OVERLOAD int##N to_signed(int##N a) { return a; } \
    WGSL_OVERLOAD int##N to_signed(float##N a) { return convert_int##N(fmin(fmax(a, -2147483648.0f), 2147483520.0f)); } \
    WGSL_OVERLOAD float##N wgsl_quantize_to_f16(float##N a) { return convert_float##N(convert_half##N(a)); } \
    WGSL_INTEGER(uint, N) WGSL_INTEGER(int, N) WGSL_FLOAT(float, N) WGSL_FLOAT(half, N)
WGSL_SIZE(, to_u32, to_i32) WGSL_SIZE(2, to_vec2u, to_vec2i) WGSL_SIZE(3, to_vec3u, to_vec3i) WGSL_SIZE(4, to_vec4u, to_vec4i)

// Components are chosen without an address, which would move the vector out of the registers.
#define WGSL_PARTS(T, S) \
    WGSL_OVERLOAD T##2 wgsl_select(T##2 no, T##2 yes, int2 which) { return convert_##S##2(which != 0) ? yes : no; } \
    WGSL_OVERLOAD T##3 wgsl_select(T##3 no, T##3 yes, int3 which) { return convert_##S##3(which != 0) ? yes : no; } \
    WGSL_OVERLOAD T##4 wgsl_select(T##4 no, T##4 yes, int4 which) { return convert_##S##4(which != 0) ? yes : no; } \
    WGSL_OVERLOAD T wgsl_component(T##2 a, uint i) { return i != 0 ? a.y : a.x; } \
    WGSL_OVERLOAD T wgsl_component(T##3 a, uint i) { return i >= 2 ? a.z : wgsl_component(a.xy, i); } \
    WGSL_OVERLOAD T wgsl_component(T##4 a, uint i) { return wgsl_component(i >= 2 ? a.zw : a.xy, i % 2); } \
    WGSL_OVERLOAD T wgsl_dot(T##2 a, T##2 b) { return a.x * b.x + a.y * b.y; } \
    WGSL_OVERLOAD T wgsl_dot(T##3 a, T##3 b) { return wgsl_dot(a.xy, b.xy) + a.z * b.z; } \
    WGSL_OVERLOAD T wgsl_dot(T##4 a, T##4 b) { return wgsl_dot(a.xy, b.xy) + wgsl_dot(a.zw, b.zw); }
WGSL_PARTS(uint, int) WGSL_PARTS(int, int) WGSL_PARTS(float, int) WGSL_PARTS(half, short)

WGSL_OVERLOAD bool wgsl_any(int a) { return a != 0; }
WGSL_OVERLOAD bool wgsl_any(int2 a) { return (a.x | a.y) != 0; }
WGSL_OVERLOAD bool wgsl_any(int3 a) { return (a.x | a.y | a.z) != 0; }
WGSL_OVERLOAD bool wgsl_any(int4 a) { return (a.x | a.y | a.z | a.w) != 0; }
#define wgsl_all(a) (!wgsl_any(!(a)))
#define wgsl_clamp(a, low, high) wgsl_min(wgsl_max(a, low), high)
// OpenCL's shifts count modulo 32, as WGSL's do.
#define wgsl_shift_right(a, b) ((a) >> (b))
#define wgsl_ceil ceil
#define wgsl_cos cos
#define wgsl_exp exp
#define wgsl_exp2 exp2
#define wgsl_floor floor
#define wgsl_fma fma
#define wgsl_inverse_sqrt rsqrt
#define wgsl_log log
#define wgsl_log2 log2
#define wgsl_pow pow
#define wgsl_round rint
#define wgsl_sign sign
#define wgsl_sin sin
#define wgsl_sqrt sqrt
#define wgsl_tanh tanh
#define wgsl_trunc trunc

#define wgsl_pack2x16float(a) as_uint(convert_half2(a))
#define wgsl_unpack2x16float(word) convert_float2(as_half2(word))
#define wgsl_pack4xu8(a) as_uint(convert_uchar4(a))
#define wgsl_pack4xi8 wgsl_pack4xu8
#define wgsl_unpack4xu8(word) convert_uint4(as_uchar4(word))
#define wgsl_unpack4xi8(word) convert_int4(as_char4(word))

#ifdef __opencl_c_integer_dot_product_input_4x8bit_packed
#define wgsl_dot4_i8 dot_4x8packed_ss_int
#define wgsl_dot4_u8 dot_4x8packed_uu_uint
#else
#define wgsl_dot4_i8(a, b) wgsl_dot(wgsl_unpack4xi8(a), wgsl_unpack4xi8(b))
#define wgsl_dot4_u8(a, b) wgsl_dot(wgsl_unpack4xu8(a), wgsl_unpack4xu8(b))
#endif
#define wgsl_dot4_i8_add(a, b, sum) wgsl_add(wgsl_dot4_i8(a, b), sum)
#define wgsl_dot4_u8_add(a, b, sum) (wgsl_dot4_u8(a, b) + (sum))

#define WGSL_ATOMIC(T, space) \
    WGSL_OVERLOAD T wgsl_atomic_load(volatile space T* at) { return *at; } \
    WGSL_OVERLOAD void wgsl_atomic_store(volatile space T* at, T x) { *at = x; }
WGSL_ATOMIC(uint, local) WGSL_ATOMIC(int, local) WGSL_ATOMIC(uint, global) WGSL_ATOMIC(int, global)
#define wgsl_atomic_add atomic_add
#define wgsl_atomic_subtract atomic_sub
#define wgsl_atomic_and atomic_and
#define wgsl_atomic_inclusive_or atomic_or
#define wgsl_atomic_exclusive_or atomic_xor
#define wgsl_atomic_min atomic_min
#define wgsl_atomic_max atomic_max
#define wgsl_atomic_exchange atomic_xchg

// The built-in values that locate a thread. Each function is given the size of the workgroup.
#define WGSL_AXES(of) vec3u((uint)of(0), (uint)of(1), (uint)of(2))
#define wgsl_workgroup_id(x, y, z) WGSL_AXES(get_group_id)
#define wgsl_num_workgroups(x, y, z) WGSL_AXES(get_num_groups)
#define wgsl_local_invocation_id(x, y, z) WGSL_AXES(get_local_id)
#define wgsl_global_invocation_id(x, y, z) WGSL_AXES(get_global_id)
#define wgsl_local_invocation_index(x, y, z) ((uint)(y * z > 1 ? get_local_linear_id() : get_local_id(0)))
#define wgsl_subgroup_size(x, y, z) ((uint)WGSL_LANES)
#define wgsl_num_subgroups(x, y, z) get_num_sub_groups()
#define wgsl_subgroup_id(x, y, z) get_sub_group_id()
#define wgsl_subgroup_invocation_id(x, y, z) get_sub_group_local_id()

// Kernels of an in-order list do not overlap.
#define wgsl_begin()
#define wgsl_await_inputs()
#define wgsl_workgroup_barrier() barrier(CLK_LOCAL_MEM_FENCE)
#define wgsl_storage_barrier() barrier(CLK_GLOBAL_MEM_FENCE)
#define wgsl_subgroup_barrier() sub_group_barrier(CLK_LOCAL_MEM_FENCE)

#define wgsl_subgroup_shuffle intel_sub_group_shuffle
#define wgsl_subgroup_shuffle_xor intel_sub_group_shuffle_xor
#define wgsl_subgroup_shuffle_up(a, by) intel_sub_group_shuffle(a, (get_sub_group_local_id() - (by)) % WGSL_LANES)
#define wgsl_subgroup_shuffle_down(a, by) intel_sub_group_shuffle(a, (get_sub_group_local_id() + (by)) % WGSL_LANES)
#define wgsl_subgroup_ballot(a) vec4u(sub_group_reduce_add((a) ? 1u << get_sub_group_local_id() : 0u), 0u, 0u, 0u)
#define wgsl_subgroup_any(a) (sub_group_any(a) != 0)
#define wgsl_subgroup_all(a) (sub_group_all(a) != 0)
#define wgsl_subgroup_add sub_group_reduce_add
#define wgsl_subgroup_min sub_group_reduce_min
#define wgsl_subgroup_max sub_group_reduce_max
#define wgsl_subgroup_inclusive_add sub_group_scan_inclusive_add
#define wgsl_subgroup_exclusive_add sub_group_scan_exclusive_add
