// 16x16 matrices on Intel's XMX units. One DPAS multiplies 8 rows by as many columns as the
// subgroup has lanes, so a matrix takes two at a width of 16, and four at a width of 8.
//
// A lane has one column of B and of the sums. Of each row of A it has one element, or two at a
// width of 8. Each generation has only one of the forms: the other compiles, and does nothing.

#if WGSL_LANES == 8
typedef int8 wgsl_rows;
typedef int wgsl_share;
#else
typedef short8 wgsl_rows;
typedef short wgsl_share;
#endif
#define WGSL_SIDES (16 / WGSL_LANES)
#define WGSL_EACH(i, count) _Pragma("unroll") for (uint i = 0; i < count; i++)
#define WGSL_EACH_SUM WGSL_EACH(top, 2) WGSL_EACH(side, WGSL_SIDES) WGSL_EACH(i, 8)

typedef struct { wgsl_rows at[2]; } matrix_a;
typedef struct { int8 at[WGSL_SIDES]; } matrix_b;
typedef struct { float8 at[2][WGSL_SIDES]; } matrix_c;

typedef wgsl_share wgsl_share_in_memory __attribute__((may_alias));
typedef int4 wgsl_octet_in_memory __attribute__((may_alias));

FUNCTION uint wgsl_place(uint row, uint column, uint stride, bool by_rows) {
    return by_rows ? row * stride + column : column * stride + row;
}

FUNCTION uint wgsl_column(uint side) { return side * WGSL_LANES + get_sub_group_local_id(); }

// A matrix whose rows follow each other in local memory is read in blocks, where a lane gets every
// WGSL_LANES-th element. Any other takes a load for each element.
#ifdef cl_intel_subgroup_local_block_io
#define WGSL_BLOCK(T, suffix, from) intel_sub_group_block_read##suffix((local const T*)(from))
#else
#define WGSL_LANE(T, from, i) ((local const T __attribute__((may_alias))*)(from))[wgsl_column(i)]
#define WGSL_BLOCK(T, suffix, from) (T##8)(WGSL_LANE(T, from, 0), WGSL_LANE(T, from, 1), WGSL_LANE(T, from, 2), \
    WGSL_LANE(T, from, 3), WGSL_LANE(T, from, 4), WGSL_LANE(T, from, 5), WGSL_LANE(T, from, 6), WGSL_LANE(T, from, 7))
#endif

FUNCTION matrix_a wgsl_block_a(local const half* from) {
    matrix_a a = {};
#if WGSL_LANES == 8
    WGSL_EACH(top, 2) a.at[top] = as_int8(WGSL_BLOCK(uint, 8, from + 128 * top));
#else
    WGSL_EACH(top, 2) a.at[top] = as_short8(WGSL_BLOCK(ushort, _us8, from + 128 * top));
#endif
    return a;
}

FUNCTION matrix_b wgsl_block_b(local const half* from) {
    ushort8 blocks[2 * WGSL_SIDES];
    WGSL_EACH(i, 2 * WGSL_SIDES) blocks[i] = WGSL_BLOCK(ushort, _us8, from + 8 * WGSL_LANES * i);
    matrix_b b = {};
    WGSL_EACH(side, WGSL_SIDES) WGSL_EACH(i, 8) {
        const uint upper = 2 * i * WGSL_SIDES + side;
        const ushort8 block = blocks[upper / 8];
        b.at[side][i] = as_int((ushort2)(block[upper % 8], block[upper % 8 + WGSL_SIDES]));
    }
    return b;
}

#define WGSL_IN_BLOCKS_local(role) if (by_rows && stride == 16) return wgsl_block_##role(from);
#define WGSL_IN_BLOCKS_global(role)

#define WGSL_MATRICES(space) \
    WGSL_OVERLOAD matrix_a wgsl_load_matrix_a(space const half* from, uint stride, bool by_rows, bool is_local) { \
        WGSL_IN_BLOCKS_##space(a) \
        matrix_a a = {}; \
        WGSL_EACH(top, 2) WGSL_EACH(i, 8) { \
            space const half* own = from + wgsl_place(8 * top + i, WGSL_SIDES * wgsl_column(0), stride, by_rows); \
            a.at[top][i] = by_rows || WGSL_SIDES == 1 \
                ? *(space const wgsl_share_in_memory*)own : as_int(vec2h(own[0], own[stride])); \
        } \
        return a; \
    } \
    WGSL_OVERLOAD matrix_b wgsl_load_matrix_b(space const half* from, uint stride, bool by_rows, bool is_local) { \
        WGSL_IN_BLOCKS_##space(b) \
        matrix_b b = {}; \
        WGSL_EACH(side, WGSL_SIDES) { \
            space const half* own = from + wgsl_place(0, wgsl_column(side), stride, by_rows); \
            space const wgsl_octet_in_memory* octets = (space const wgsl_octet_in_memory*)own; \
            if (!by_rows) b.at[side] = (int8)(octets[0], octets[1]); \
            else WGSL_EACH(i, 8) b.at[side][i] = as_int(vec2h(own[2 * i * stride], own[(2 * i + 1) * stride])); \
        } \
        return b; \
    } \
    WGSL_OVERLOAD matrix_c wgsl_load_matrix_c(space const float* from, uint stride, bool by_rows, bool is_local) { \
        matrix_c c = {}; \
        WGSL_EACH_SUM c.at[top][side][i] = from[wgsl_place(8 * top + i, wgsl_column(side), stride, by_rows)]; \
        return c; \
    } \
    WGSL_OVERLOAD void wgsl_store_matrix_c(matrix_c c, space float* to, uint stride, bool by_rows, bool is_local) { \
        WGSL_EACH_SUM to[wgsl_place(8 * top + i, wgsl_column(side), stride, by_rows)] = c.at[top][side][i]; \
    }
WGSL_MATRICES(local) WGSL_MATRICES(global)

FUNCTION matrix_c wgsl_multiply_add(matrix_a a, matrix_b b, matrix_c c) {
    WGSL_EACH(top, 2) WGSL_EACH(side, WGSL_SIDES) {
        c.at[top][side] = intel_sub_group_f16_f16_matrix_mad_k16(a.at[top], b.at[side], c.at[top][side]);
    }
    return c;
}
