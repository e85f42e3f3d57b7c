// WGSL's vectors and declarations, for CUDA and HIP.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef float f32;

#define METHOD __device__ __forceinline__
#define FUNCTION static METHOD
#define KERNEL(x, y, z) extern "C" __global__ __launch_bounds__(x * y * z)
#define CONSTANT static constexpr
#define STORAGE
#define WORKGROUP
#define WORKGROUP_ARRAY(T, name, len) __shared__ __attribute__((aligned(16))) T name[len]
#define OUTPUT(T) T* __restrict__
#define UPDATED(T) T*
#define MAKE(T, ...) T{__VA_ARGS__}
#define ZERO(T) T{}

template <class T, int N> struct vec;

template <class T> struct alignas(2 * sizeof(T)) vec<T, 2> {
    T x, y;
    vec() = default;
    METHOD explicit vec(T all) : x(all), y(all) {}
    METHOD vec(T x, T y) : x(x), y(y) {}
};

template <class T> struct alignas(4 * sizeof(T)) vec<T, 3> {
    T x, y, z;
    vec() = default;
    METHOD explicit vec(T all) : x(all), y(all), z(all) {}
    METHOD vec(T x, T y, T z) : x(x), y(y), z(z) {}
};

template <class T> struct alignas(4 * sizeof(T)) vec<T, 4> {
    T x, y, z, w;
    vec() = default;
    METHOD explicit vec(T all) : x(all), y(all), z(all), w(all) {}
    METHOD vec(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
};

#define WGSL_VECTORS(T, letter) \
    typedef vec<T, 2> vec2##letter; typedef vec<T, 3> vec3##letter; typedef vec<T, 4> vec4##letter;
WGSL_VECTORS(u32, u) WGSL_VECTORS(i32, i) WGSL_VECTORS(f32, f) WGSL_VECTORS(bool, b)

// A vector of R that holds `term(component, with)` for each component.
#define WGSL_EACH_2(R, term, with) vec<R, 2>(term(x, with), term(y, with))
#define WGSL_EACH_3(R, term, with) vec<R, 3>(term(x, with), term(y, with), term(z, with))
#define WGSL_EACH_4(R, term, with) vec<R, 4>(term(x, with), term(y, with), term(z, with), term(w, with))
#define WGSL_SIZES(define, R, with) define(2, R, with) define(3, R, with) define(4, R, with)

#define WGSL_PREFIXED(i, op) op a.i
#define WGSL_PREFIX(N, R, op) \
    template <class T> FUNCTION vec<R, N> operator op(vec<T, N> a) { return WGSL_EACH_##N(R, WGSL_PREFIXED, op); }
WGSL_SIZES(WGSL_PREFIX, T, -) WGSL_SIZES(WGSL_PREFIX, T, ~) WGSL_SIZES(WGSL_PREFIX, T, !)

#define WGSL_INFIXED(i, op) a.i op b.i
#define WGSL_INFIX(N, R, op) \
    template <class T, class U> FUNCTION vec<R, N> operator op(vec<T, N> a, vec<U, N> b) { return WGSL_EACH_##N(R, WGSL_INFIXED, op); }
#define WGSL_ARITHMETIC(op) WGSL_SIZES(WGSL_INFIX, T, op) \
    template <class T, int N> FUNCTION vec<T, N> operator op(vec<T, N> a, T b) { return a op vec<T, N>(b); } \
    template <class T, int N> FUNCTION vec<T, N> operator op(T a, vec<T, N> b) { return vec<T, N>(a) op b; }
WGSL_ARITHMETIC(+) WGSL_ARITHMETIC(-) WGSL_ARITHMETIC(*) WGSL_ARITHMETIC(/) WGSL_ARITHMETIC(%)
WGSL_ARITHMETIC(&) WGSL_ARITHMETIC(|) WGSL_ARITHMETIC(^) WGSL_ARITHMETIC(<<) WGSL_ARITHMETIC(>>)
WGSL_SIZES(WGSL_INFIX, bool, ==) WGSL_SIZES(WGSL_INFIX, bool, <) WGSL_SIZES(WGSL_INFIX, bool, <=)
WGSL_SIZES(WGSL_INFIX, bool, !=) WGSL_SIZES(WGSL_INFIX, bool, >) WGSL_SIZES(WGSL_INFIX, bool, >=)

template <class To, class From> FUNCTION To wgsl_bitcast(From from) {
    static_assert(sizeof(To) == sizeof(From), "a bitcast keeps the size");
    union { From from; To to; } both = {from};
    return both.to;
}
