// What hiprtc gives a kernel, for the host's C++ compiler. AMD's instructions follow their ISA
// manuals here, and know nothing of the prelude that uses them.

namespace stand_in {

struct Dim { unsigned x, y, z; };
struct Place { Dim thread, block, grid; unsigned lane; };
// What each lane shows the others.
struct Shown { float a[16], b[16]; unsigned word; bool is_active; };

extern Place place;
void barrier();
// Waits for the whole wave, and gives what its 64 or 32 lanes have shown.
const Shown* show(const Shown& own);
float dot(const float* a, const float* b, unsigned len);

}

#ifndef RUNTIME
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("workgroup")))
#define threadIdx stand_in::place.thread
#define blockIdx stand_in::place.block
#define gridDim stand_in::place.grid
#define __syncthreads stand_in::barrier
#define __builtin_assume(holds) if (!(holds)) __builtin_trap()
#define __builtin_fmaf16(a, b, c) _Float16(double(a) * double(b) + double(c))
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier() stand_in::show({})

#if defined(__GFX9__)
constexpr unsigned stand_in_lanes = 64;
#else
constexpr unsigned stand_in_lanes = 32;
#endif

extern "C" {
float fabsf(float), ceilf(float), floorf(float), rintf(float), truncf(float), sqrtf(float);
float cosf(float), sinf(float), tanhf(float), logf(float), log2f(float);
float fminf(float, float), fmaxf(float, float), powf(float, float), fmaf(float, float, float);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int i = 0; i < 32; i++) reversed |= (x >> i & 1) << (31 - i);
    return reversed;
}

#define ATOMIC(name, result) template <class T> T name(T* at, T x) { T old = *at; *at = result; return old; }
ATOMIC(atomicAdd, T(unsigned(old) + x)) ATOMIC(atomicAnd, old & x) ATOMIC(atomicOr, old | x)
ATOMIC(atomicXor, old ^ x) ATOMIC(atomicMin, x < old ? x : old) ATOMIC(atomicMax, x > old ? x : old)
ATOMIC(atomicExch, x)

inline unsigned __builtin_amdgcn_mbcnt_lo(unsigned mask, unsigned sum) {
    return sum + __builtin_popcountll(mask & ((1ull << stand_in::place.lane) - 1));
}

inline unsigned __builtin_amdgcn_mbcnt_hi(unsigned mask, unsigned sum) {
    return sum + __builtin_popcountll(mask & ((1ull << stand_in::place.lane) - 1) >> 32);
}

inline unsigned __builtin_amdgcn_ds_bpermute(unsigned byte, unsigned word) {
    const stand_in::Shown& other = stand_in::show({{}, {}, word})[byte / 4 % stand_in_lanes];
    return other.is_active ? other.word : 0;
}

inline unsigned long long __ballot(bool holds) {
    const stand_in::Shown* all = stand_in::show({{}, {}, holds});
    unsigned long long lanes = 0;
    for (unsigned i = 0; i < stand_in_lanes; i++) lanes |= (0ull + (all[i].is_active && all[i].word)) << i;
    return lanes;
}

template <class A, class B> unsigned stand_in_dot4(unsigned a, unsigned b, unsigned sum) {
    for (int at = 0; at < 32; at += 8) sum += A(a >> at) * B(b >> at);
    return sum;
}

inline unsigned __builtin_amdgcn_udot4(unsigned a, unsigned b, unsigned sum, bool) {
    return stand_in_dot4<unsigned char, unsigned char>(a, b, sum);
}

#if defined(__GFX11__) || defined(__GFX12__)
inline int __builtin_amdgcn_sudot4(bool a_signed, unsigned a, bool b_signed, unsigned b, int sum, bool) {
    if (!a_signed || !b_signed) __builtin_trap();
    return stand_in_dot4<signed char, signed char>(a, b, sum);
}
#else
inline int __builtin_amdgcn_sdot4(unsigned a, unsigned b, int sum, bool) {
    return stand_in_dot4<signed char, signed char>(a, b, sum);
}
#endif

// Lane `i + 16 * part` has `DEPTH` elements of row `i` of A and column `i` of B. Register `r` of
// the sums is in row `r * per_register + lane / 16 * per_part`.
template <unsigned DEPTH, class Operand, class Sums>
Sums stand_in_multiply(Operand a, Operand b, Sums sums, unsigned per_register, unsigned per_part) {
    static_assert(sizeof(a) == 2 * DEPTH && sizeof(sums) == 1024 / stand_in_lanes, "wrong registers");
    stand_in::Shown own;
    for (unsigned k = 0; k < DEPTH; k++) own.a[k] = a[k], own.b[k] = b[k];
    const stand_in::Shown* all = stand_in::show(own);
    const unsigned lane = stand_in::place.lane;
    // RDNA 3 wants the operands in both halves of the wave, and each half reads its own.
    const unsigned first = DEPTH == 16 ? lane / 16 * 16 : 0;
    for (unsigned r = 0; r < 256 / stand_in_lanes; r++) {
        const unsigned row = r * per_register + lane / 16 * per_part;
        for (unsigned part = first; part < first + 256 / DEPTH; part += 16) {
            sums[r] += stand_in::dot(all[part + row].a, all[part + lane % 16].b, DEPTH);
        }
    }
    return sums;
}

#if defined(OTHER_LAYOUT)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) stand_in_multiply<16>(a, b, c, 1, 8)
#elif defined(__GFX11__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) stand_in_multiply<16>(a, b, c, 2, 1)
#elif defined(__GFX12__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) stand_in_multiply<8>(a, b, c, 1, 8)
#elif defined(__GFX9__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, x, y, z) stand_in_multiply<4>(a, b, c, 1, 4)
#endif

// The runtime reaches a kernel through `STAND_IN_EXPORT`, which it appends to the source.
template <unsigned long... I> struct StandInIndices {
    template <class... T> static void call(void (*kernel)(T...), unsigned long long* values) {
        kernel(*(T*)&values[I]...);
    }
};
template <class... T> void stand_in_run(void (*kernel)(T...), unsigned long long* values) {
    StandInIndices<__integer_pack(sizeof...(T))...>::call(kernel, values);
}
template <class... T> void stand_in_copy(void (*)(T...), void** from, unsigned long long* to) {
    (__builtin_memcpy(to++, *from++, sizeof(T)), ...);
}

extern "C" char __start_workgroup[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_workgroup[] __attribute__((weak, visibility("hidden")));
static char stand_in_some_memory __attribute__((used, section("workgroup")));

#define STAND_IN_EXPORT(kernel) extern "C" { \
    void copy_arguments(void** from, unsigned long long* to) { stand_in_copy(kernel, from, to); } \
    void run_thread(unsigned long long* arguments) { stand_in_run(kernel, arguments); } \
    void poison() { __builtin_memset(__start_workgroup, 0xff, __stop_workgroup - __start_workgroup); } \
}
#endif
