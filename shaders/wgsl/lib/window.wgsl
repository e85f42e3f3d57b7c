{# Defines `tap_pixel(pixel, tap)`: the pixel of the input that one tap sees for a pixel of the
   output, or OUTSIDE if it sees padding. Both count through the whole batch. #}
{% macro declare(w) %}
const OUTSIDE = 0xffffffffu;

fn tap_pixel(pixel: u32, tap: u32) -> u32 {
    {% if w.size == [1, 1] and w.stride == [1, 1] and w.image == w.places %}
    return pixel;
    {% else %}
    // Padding above and to the left wraps around, to far past the end.
    let y = pixel / {{ w.places[1] }}u % {{ w.places[0] }}u * {{ w.stride[0] }}u + tap / {{ w.size[1] }}u * {{ w.dilation[0] }}u - {{ w.before[0] }}u;
    let x = pixel % {{ w.places[1] }}u * {{ w.stride[1] }}u + tap % {{ w.size[1] }}u * {{ w.dilation[1] }}u - {{ w.before[1] }}u;
    let seen = (pixel / {{ w.places[0] * w.places[1] }}u * {{ w.image[0] }}u + y) * {{ w.image[1] }}u + x;
    return select(seen, OUTSIDE, y >= {{ w.image[0] }}u || x >= {{ w.image[1] }}u);
    {% endif %}
}
{% endmacro %}
