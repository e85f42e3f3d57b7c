{# Defines `name(x, thread)`, which reduces `x` over each aligned team of `lanes` threads and gives
   all of them the result. `join` is "sum" or "max". Every thread of the workgroup must call it. #}
{% macro team_reduce(name, join, type, lanes, subgroup) %}
{% set joined = "x + other" if join == "sum" else "max(x, other)" %}
{% if lanes > subgroup %}
var<workgroup> {{ name }}_shares: array<{{ type }}, THREADS>;
{% endif %}
fn {{ name }}(own: {{ type }}, thread: u32) -> {{ type }} {
    var x = own;
    {% for distance in [1, 2, 4, 8, 16, 32, 64, 128, 256, 512] if distance < lanes %}
    {
        {% if distance < subgroup %}
        let other = subgroupShuffleXor(x, {{ distance }}u);
        {% else %}
        {{ name }}_shares[thread] = x;
        workgroupBarrier();
        let other = {{ name }}_shares[thread ^ {{ distance }}u];
        workgroupBarrier();
        {% endif %}
        x = {{ joined }};
    }
    {% endfor %}
    return x;
}
{% endmacro %}

{# Defines `name(row, quad)`: four elements of a plain f32 matrix, with zeros past the row's end. #}
{% macro quad_reader(name, matrix) %}
fn {{ name }}(row: u32, quad: u32) -> vec4<f32> {
    {% if matrix.len % 4 == 0 %}
    {% if matrix.len % 32 != 0 %}
    if quad >= {{ matrix.len // 4 }}u { return vec4<f32>(); }
    {% endif %}
    return {{ matrix.name }}[row * {{ matrix.len // 4 }}u + quad];
    {% else %}
    let at = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let i = row * {{ matrix.len }}u + min(at, vec4({{ matrix.len - 1 }}u));
    let x = vec4({{ matrix.name }}[i.x], {{ matrix.name }}[i.y], {{ matrix.name }}[i.z], {{ matrix.name }}[i.w]);
    return select(vec4<f32>(), x, at < vec4({{ matrix.len }}u));
    {% endif %}
}
{% endmacro %}

{# Defines `name(index, group)`: the stored form of 32 weights. See `WeightLayout` for the addresses. #}
{% macro weight_reader(name, weight, first_row="0u") %}
fn {{ name }}(index: u32, group: u32) -> Packed_{{ weight.format.name }} {
    let row = {{ first_row }} + index;
    let tile = row / 8u * {{ weight.tile_quads }}u;
    var packed: Packed_{{ weight.format.name }};
    {% for plane in weight.planes %}
    {
        let entry = group / {{ plane.groups }}u * 8u + row % 8u;
        {% if plane.words == 4 %}
        packed.p{{ loop.index0 }} = {{ weight.name }}[tile + {{ plane.offset }}u + entry];
        {% else %}
        packed.p{{ loop.index0 }} = {{ weight.name }}[tile + {{ plane.offset }}u + entry / 4u][row % 4u];
        {% endif %}
    }
    {% endfor %}
    return packed;
}
{% endmacro %}

{# Defines `f16_gain`, which returns a power of two that brings `largest` near 2^12, so that a row fits
   f16 whatever its size. #}
{% macro f16_gain() %}
fn f16_gain(largest: f32) -> f32 {
    let exponent = clamp(bitcast<u32>(largest) >> 23u, 40u, 254u);
    return bitcast<f32>((266u - exponent) << 23u);
}
{% endmacro %}
