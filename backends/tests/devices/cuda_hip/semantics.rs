//! Printed C means what the WGSL specification says, where C alone would not.

use std::sync::Arc;
use std::time::Duration;

use strata_backends::cuda_hip::CudaHipDevice;
use strata_core::{Device, Launch};
use strata_shaders::{Binding, Dialect, Dispatch, KernelPlan, Shader, print};

/// `n(x)` and `f(x)` hide a constant from the compilers.
const HEAD: &str = "
    enable f16;
    @group(0) @binding(0) var<storage, read> zero: array<u32>;
    @group(0) @binding(1) var<storage, read_write> results: array<u32>;
    var<private> counter = 7u;
    var<private> table = array(vec2(1u, 2u), vec2(3u, 4u));
    var<workgroup> tally: atomic<i32>;
    struct Pair { short: u32, float: vec3<f32> }
    const PRIMES = array(2u, 3u, 5u);
    fn n(x: u32) -> u32 { return x + zero[0]; }
    fn i(x: i32) -> i32 { return x + i32(zero[0]); }
    fn f(x: f32) -> f32 { return x + f32(zero[0]); }
    fn bump() -> u32 { counter++; return counter; }
    fn twice(x: ptr<function, u32>) { *x *= 2u; }
";

/// The bodies of functions of `thread`, and what they give thread 5 of 64.
const CASES: &[(&str, i64)] = &[
    ("return n(1) << n(33);", 2),
    ("return (vec2(n(64)) >> vec2(n(34), n(1))).x;", 16),
    ("return u32(i(-8) >> n(33));", -4),
    ("return u32(i(-1) << 31u);", 1 << 31),
    ("return n(9) / n(0) + 100 * (n(9) % n(0));", 9),
    ("return u32(i(-2147483648) / i(-1));", 1 << 31),
    ("return u32(i(-7) % i(2) + i(-7) / 2);", -4),
    ("return u32((vec2(i(2147483647)) + 1).y);", 1 << 31),
    ("return u32(i(65536) * i(65537) - i(-2147483648));", 0x8001_0000),
    ("return u32(abs(i(-2147483648)) ^ -i(-2147483648));", 0),
    ("return u32(f(-3.0));", 0),
    ("return u32(f(1e20));", 4_294_967_040),
    ("return u32(i32(f(1e20)));", 2_147_483_520),
    ("return u32(vec2<i32>(vec2(f(-2.9))).x);", -2),
    ("return u32(round(f(2.5)) + 10 * round(f(3.5)));", 42),
    ("return u32(10 * (f(-7.5) % f(2.0)) + 100);", 85),
    ("return u32(4 * fract(f(-1.25)) + sign(f(-3.0)));", 2),
    ("return pack2x16float(vec2(f(1.0), f(-2.0)));", 0xc000_3c00),
    (
        "return bitcast<u32>(vec4<f16>(vec4(unpack2x16float(n(1)), unpack2x16float(n(0x3c00c000)))).zw);",
        0x3c00_c000,
    ),
    ("let h = vec4(f16(f(3.0))); return u32(fma(h, h * h, h - 1h).w / f16(f(2.0)) * 2h);", 29),
    ("return u32(i(1) + dot4I8Packed(n(0x807f02ff), n(0x80020303)));", 1 + 16384 + 254 + 6 - 3),
    ("return dot4U8Packed(n(0xff0000ff), n(0xff000002));", 255 * 257),
    ("return pack4xI8(unpack4xI8(n(0x80ff017f)) >> vec4(1u));", 0xc0ff_003f),
    ("return u32(extractBits(i(0xf0), n(4), n(4)));", -1),
    (
        "return insertBits(n(0), n(0xff), n(28), n(8)) + extractBits(n(0xff000000), n(28), n(9));",
        0xf000_000f,
    ),
    ("return firstLeadingBit(n(0)) + u32(firstLeadingBit(i(-9))) + countTrailingZeros(n(0));", 34),
    ("return reverseBits(n(6)) + countOneBits(n(7)) + firstTrailingBit(n(8));", 0x6000_0006),
    (
        "return u32(all(vec2(n(1), n(2)) > vec2(1u))) + 2 * u32(any(!(vec3(n(1)) != vec3(0, 1, 2))));",
        2,
    ),
    (
        "return dot(select(vec3(1u), vec3(10u), vec3(n(0), n(1), n(0)) == vec3(0u)), vec3(1, 2, 3));",
        42,
    ),
    // A variable is read before a call on its right changes it.
    ("return counter + 10 * bump() + 100 * counter;", 887),
    ("var x = n(3); let old = x; twice(&x); return 10 * old + x;", 36),
    (
        "var a = array(1u, 2u); var k = n(0); let p = &a[k]; k = 1; *p += 5; return 10 * a[0] + a[1];",
        62,
    ),
    ("var v = vec4(1u, 2u, 3u, 4u); v[n(2)] = 9; return v[n(2)] + 10 * (v + v)[n(3)];", 89),
    ("return PRIMES[n(2)] + 10 * table[n(1)].y;", 45),
    (
        "var p = Pair(n(1), vec3(2.0)); let q = p; p.float.z = 5.0; return u32(q.float.z + p.float.z) + q.short;",
        8,
    ),
    (
        "var s = 0u; for (var k = 0u; k < n(6); k++) { var z: u32; z++; if k % 2 == 0 { continue; } s += k * z; } return s;",
        9,
    ),
    ("var k = 0u; loop { let d = k + 2; continuing { k = d; break if k > n(6); } } return k;", 8),
    (
        "var s = 0u; for (var k = 0; k < i(4); k++) { switch k { case 0, 2: { s += 1; } case 1: { continue; } default: { break; } } s += 10; } return s;",
        32,
    ),
    (
        "if thread == 0 { atomicStore(&tally, 0); } workgroupBarrier(); atomicSub(&tally, 1); workgroupBarrier(); return u32(atomicLoad(&tally));",
        -64,
    ),
    ("return subgroupAdd(select(0u, thread, thread < 32)) + subgroupMin(thread + 4);", 500),
    ("return 100 * subgroupExclusiveAdd(thread) + subgroupInclusiveAdd(vec2(thread)).y;", 1015),
    (
        "return subgroupShuffleUp(thread, 2u) + 10 * subgroupShuffleDown(thread, 2u) + 100 * subgroupBroadcast(thread, 9u);",
        973,
    ),
    (
        "return u32(subgroupShuffleXor(vec2(f32(thread)), 3u).y) + subgroupBallot(thread == 8).x + u32(subgroupAll(thread < 9));",
        262,
    ),
];

fn shader(source: String) -> Shader {
    Shader { name: "test", source }
}

fn check(gpu: &CudaHipDevice) {
    let mut source = HEAD.to_owned();
    let mut calls = String::new();
    for (i, (body, _)) in CASES.iter().enumerate() {
        source += &format!("fn case_{i}(thread: u32) -> u32 {{ {body} }}\n");
        calls += &format!("results[{i} * 64 + thread] = case_{i}(thread);\n");
    }
    source += "@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) thread: u32)";
    let dispatch = Dispatch {
        shader: Arc::new(shader(format!("{source} {{ {calls} }}"))),
        bindings: [0, 1].map(|buffer| Binding { buffer, slab: 0, writable: buffer == 1 }).into(),
        rows: None,
        grid: [1; 3],
    };
    let plan = KernelPlan { dispatches: vec![dispatch], ..KernelPlan::default() };
    // SAFETY: the shader stays within these two buffers.
    #[allow(unsafe_code)]
    let kernel = unsafe { gpu.compile_plan(plan, |_| false) }.unwrap();
    let buffers = [4, 256 * CASES.len()].map(|bytes| gpu.allocate(bytes).unwrap());
    gpu.launch(&Launch::new(kernel, buffers.to_vec())).unwrap();
    let read = gpu.read(&buffers[1], 0, buffers[1].bytes).unwrap();
    let words: Vec<u32> =
        bytemuck::pod_collect_to_vec(&read.wait(Duration::from_secs(600)).unwrap());
    for (found, &(body, expected)) in words.chunks(64).zip(CASES) {
        assert_eq!(found[5], expected as u32, "{body} on {}", gpu.info());
    }
}

#[test]
fn printed_kernels_keep_wgsls_meaning() {
    let stand_ins = ["gfx1100", "gfx942"].into_iter().filter_map(super::stand_in_gpu);
    stand_ins.chain(super::real_gpus()).for_each(|gpu| check(&gpu));
}

fn printed(declarations: &str, body: &str) -> strata_core::Result<String> {
    let source = format!("{declarations} @compute @workgroup_size(1) fn main() {{ {body} }}");
    let text = print(&shader(source), &[0], Dialect::Cuda)?.text;
    Ok(text.split("// ---- test.wgsl").last().unwrap().into())
}

#[test]
fn what_has_no_c_is_refused_by_name() {
    let padded = "struct Padded { a: vec3<f32>, b: f32 }
        @group(0) @binding(0) var<storage, read_write> x: array<Padded>;";
    for (declarations, body, name) in [
        ("", "var x = 0.5; x = acosh(x);", "Acosh"),
        ("", "var x: mat2x2<f32>;", "Matrix"),
        (padded, "x[0].b = 1.0;", "the layout of Padded"),
        (
            "@group(0) @binding(0) var<storage> x: array<f32>;",
            "var n = arrayLength(&x);",
            "ArrayLength",
        ),
    ] {
        let message = printed(declarations, body).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains("cannot be printed"), "{message}");
    }
}

#[test]
fn only_weights_are_read_ahead_of_the_wait() {
    let declarations = "
        @group(0) @binding(0) var<storage> weights: array<u32>;
        @group(0) @binding(1) var<storage> input: array<u32>;
        @group(0) @binding(2) var<storage, read_write> output: array<u32>;
        fn early() -> u32 { let w = weights[1]; return w + input[1]; }";
    let events = |body| {
        let text = printed(declarations, body).unwrap();
        let main = text.split("KERNEL(").last().unwrap();
        let code = if main.contains("fn_early") { &text } else { main };
        let words = [("weights[", 'w'), ("input[", 'i'), ("output[", 'o'), ("await_inputs", '|')];
        let events = |line: &str| {
            String::from_iter(words.iter().filter(|x| line.contains(x.0)).map(|x| x.1))
        };
        code.lines().map(events).collect::<String>()
    };
    assert_eq!(events("let w = weights[0]; let x = input[0]; output[0] = w + x;"), "w|io");
    assert_eq!(events("let w = weights[input[0]]; output[0] = w;"), "|wio");
    assert_eq!(events("if weights[0] > 0 { output[0] = 1; } output[1] = 2;"), "w|o|o");
    assert_eq!(events("loop { let w = weights[0]; if input[w] > 0 { break; } }"), "|wi");
    assert_eq!(events("output[0] = early();"), "w|i|o");
}
