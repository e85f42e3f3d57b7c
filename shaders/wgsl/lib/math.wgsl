{# The activation functions that a fused expression may call. #}
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 88.0)));
}

fn relu2(x: f32) -> f32 {
    return max(x, 0.0) * max(x, 0.0);
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// Some drivers compute tanh from exp, which overflows, and loses small values.
fn stable_tanh(x: f32) -> f32 {
    return select(tanh(clamp(x, -15.0, 15.0)), x - x * x * x / 3.0, abs(x) < 0.02);
}

fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + e), e - 0.5 * e * e, e < 0.005);
}

fn gelu_tanh(x: f32) -> f32 {
    return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
}

// The error function is Abramowitz and Stegun's 7.1.26, good to 1.5e-7.
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.2316419 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    return x * select(1.0 - tail, tail, x < 0.0);
}

// The same formula, and Taylor's series near 0.
fn erf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let near = 1.1283791671 * x * (1.0 + x * x * (0.1 * x * x - 0.3333333333));
    return select(sign(x) * (1.0 - series * exp(-x * x)), near, abs(x) < 0.1);
}

// It tests the bits, since a driver may assume that no float is NaN.
fn is_nan(x: f32) -> f32 {
    return select(0.0, 1.0, (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u);
}

// WGSL's `pow` is defined only for a positive base.
fn signed_pow(x: f32, y: f32) -> f32 {
    if y == 0.0 { return 1.0; }
    if x == 0.0 { return select(1.0 / x, 0.0, y > 0.0); }
    let size = pow(abs(x), y);
    if x > 0.0 { return size; }
    if y != floor(y) { return bitcast<f32>(bitcast<u32>(x) | 0x7fc00000u); }
    return select(-size, size, y == 2.0 * floor(0.5 * y));
}

fn to_id(x: f32) -> u32 {
    return select(0xffffffffu, u32(x), x >= 0.0 && 4294967296.0 > x);
}
