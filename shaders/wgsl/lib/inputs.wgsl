{# The input of a matrix product, read 16 elements at a time. An RMS norm's weights are applied
   here; its division commutes with the product, so it waits for the end. #}
{% from "lib/macros.wgsl" import quad_reader %}
const GROUPS = {{ groups }}u;

{{ quad_reader("input_quad", input) }}
{% if norm %}
{{ quad_reader("norm_quad", norm.weight) }}
{% endif %}

// 16 neighbouring elements, with the sum of their squares and their largest magnitude.
struct Run {
    quads: array<vec4<f32>, 4>,
    squares: f32,
    largest: f32,
}

fn read_run(row: u32, run: u32) -> Run {
    var result: Run;
    var largest = vec4<f32>();
    var squares = vec4<f32>();
    {% if shuffled is not defined or not shuffled %}
    if run >= 2u * GROUPS { return result; }
    {% endif %}
    {% for i in range(4) %}
    {% if shuffled is defined and shuffled %}
    {% set quad = "run / 8u * 32u + run % 8u + " ~ 8 * i ~ "u" %}
    {{ "if " ~ quad ~ " < 8u * GROUPS" if padded > groups }}
    {% else %}
    {% set quad = "4u * run + " ~ i ~ "u" %}
    {% endif %}
    {
        let x = input_quad(row, {{ quad }});
        squares = fma(x, x, squares);
        result.quads[{{ i }}] = x{% if norm %} * norm_quad(0u, {{ quad }}){% endif %};
        largest = max(largest, abs(result.quads[{{ i }}]));
    }
    {% endfor %}
    result.squares = (squares.x + squares.y) + (squares.z + squares.w);
    result.largest = max(max(largest.x, largest.y), max(largest.z, largest.w));
    return result;
}

// Returns the norm's factor for a row's products.
fn norm_factor(squares: f32) -> f32 {
    {% if norm %}
    return inverseSqrt(fma(squares, 1.0 / {{ input.len }}.0, {{ norm.eps }}));
    {% else %}
    return 1.0;
    {% endif %}
}

// 16 elements as signed bytes, with their scale and their sum after rounding.
struct Rounded {
    bytes: vec4<u32>,
    scale_and_sum: vec2<f32>,
}

fn round_run(run: Run) -> Rounded {
    let gain = 127.0 / max(run.largest, 1e-30);
    var bytes: vec4<u32>;
    var sum = 0;
    {% for i in range(4) %}
    {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        let q = bitcast<vec4<u32>>(fma(run.quads[{{ i }}], vec4(gain), vec4(12582912.0))) & vec4(255u);
        bytes[{{ i }}] = q.x | (q.y << 8u) | (q.z << 16u) | (q.w << 24u);
        sum += dot4I8Packed(bytes[{{ i }}], 0x01010101u);
    }
    {% endfor %}
    // `max` drops a NaN, which would turn a fault into plausible numbers. The squares keep it.
    let is_nan = (bitcast<u32>(run.squares) & 0x7fffffffu) > 0x7f800000u;
    let scale = select(run.largest * (1.0 / 127.0), run.squares, is_nan);
    return Rounded(bytes, vec2(scale, scale * f32(sum)));
}
