// The `native_` functions of lib/hopper.wgsl, for sm_90a.

#undef KERNEL
#undef WORKGROUP_ARRAY
#undef WORKGROUP_SLICE
#define KERNEL(x, y, z) extern "C" __global__ __launch_bounds__(x * y * z, RESIDENT)
// The matrix units swizzle a block's rows by the bits of their addresses.
#define WORKGROUP_ARRAY(T, name, len) __shared__ __attribute__((aligned(1024))) T name[len]
#define WORKGROUP_SLICE(T, name, offset) T* const name = (T*)(wgsl_block_memory + offset)
extern __shared__ __attribute__((aligned(1024))) char wgsl_block_memory[];

FUNCTION u32 wgsl_address(const vec4u* staged) { return (u32)__cvta_generic_to_shared(staged); }

FUNCTION void native_copy(u32 to, u32 from, bool wanted, const vec4u* source, vec4u* staged) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
        :: "r"(wgsl_address(staged) + 16 * to), "l"(source + from), "r"((u32)wanted) : "memory");
}

FUNCTION void native_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

FUNCTION void native_await_copies(u32 later) {
#define WGSL_AWAIT_COPIES(n) if (later == n) asm volatile("cp.async.wait_group " #n ";" ::: "memory");
    WGSL_AWAIT_COPIES(0) WGSL_AWAIT_COPIES(1) WGSL_AWAIT_COPIES(2) WGSL_AWAIT_COPIES(3)
    asm volatile("fence.proxy.async.shared::cta; bar.sync 0;" ::: "memory");
}

FUNCTION u32 native_widen(u32 bytes, u32 pair, u32 centre, u32 scale, u32 rest) {
    // Puts each byte in the mantissa of the f16 value 1024.
    u32 two = __byte_perm(bytes, 0x64646464u, pair ? 0x4342 : 0x4140);
    asm("sub.rn.f16x2 %0, %0, %1; fma.rn.f16x2 %0, %0, %2, %3;" : "+r"(two) : "r"(centre), "r"(scale), "r"(rest));
    return two;
}

template <class Left> FUNCTION void native_pin_left(Left* left) {
#pragma unroll
    for (u32 i = 0; i < 16; i++) asm volatile("" : "+r"(((u32*)left)[i]) :: "memory");
}

// A pin is no instruction, so the assembler does not see it. This store is one, and never runs.
template <class Left> FUNCTION void native_keep_left(Left* left) {
#pragma unroll
    for (u32 i = 0; i < 16; i++)
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p st.shared.u32 [%1], %0; }" :: "r"(((u32*)left)[i]), "r"(gridDim.z));
}

template <class Sums> FUNCTION void native_pin_sums(Sums* sums) {
#pragma unroll
    for (u32 i = 0; i < 32; i++) asm volatile("" : "+f"(((f32*)sums)[i]) :: "memory");
}

FUNCTION void native_begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUNCTION void native_commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

FUNCTION void native_await_products(u32 later) {
    if (later == 0) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    if (later == 1) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <int ACROSS> FUNCTION void wgsl_multiply_block(f32* d, const vec4u* left, u32 address, bool adds) {
#pragma unroll
    for (u32 k = 0; k < 4; k++) {
        // The 128-byte swizzle, eight rows every 1,024 bytes, and the address in quads.
        const u64 right = 0x4000004000000000ull | (0x400000u + (address >> 4) + k * (ACROSS ? 128 : 2));
#define WGSL_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
            "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
            "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"
            : WGSL_FOUR(0), WGSL_FOUR(4), WGSL_FOUR(8), WGSL_FOUR(12), WGSL_FOUR(16), WGSL_FOUR(20), WGSL_FOUR(24), WGSL_FOUR(28)
            : "r"(left[k].x), "r"(left[k].y), "r"(left[k].z), "r"(left[k].w), "l"(right), "r"((u32)(adds || k > 0)), "n"(ACROSS));
    }
}

template <class Sums, class Left> FUNCTION void native_dot_rows(Sums* sums, Left* left, u32 block, bool adds, vec4u* staged) {
    wgsl_multiply_block<0>((f32*)sums, (vec4u*)left, wgsl_address(staged) + 16 * block, adds);
}

template <class Sums, class Left> FUNCTION void native_mix_rows(Sums* sums, Left* left, u32 block, vec4u* staged) {
    wgsl_multiply_block<1>((f32*)sums, (vec4u*)left, wgsl_address(staged) + 16 * block, true);
}
