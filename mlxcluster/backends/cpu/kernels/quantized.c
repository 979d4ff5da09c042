// Products with a quantized matrix. A small piece of it at a time is unpacked into the cache, and
// used for a block of the input's rows. So both directions read the one packed copy as it lies.

#include <omp.h>

#include "quantized.h"
#include "tiles.h"

enum {
    STRIP = 4,  // The matrix's rows that the forward product takes at once.
    DOT_ROWS = TILE_ROWS / 2,
    // The piece that the transposed product takes. Its width is a multiple of every group's size.
    PIECE_ROWS = 256,
    PIECE_COLUMNS = 128,
    PIECE_STRIDE = PIECE_COLUMNS + 16,
    ROWS_AHEAD = 2 * STRIP,
};

typedef float Weights __attribute__((vector_size(32), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4)));
typedef int32_t Codes __attribute__((vector_size(32)));
typedef uint32_t Bits __attribute__((vector_size(32)));

static inline float from_bits(uint32_t bits) {
    const union { uint32_t bits; float value; } both = {bits};
    return both.value;
}

static inline float scale_at(const void *scales, int64_t type, int64_t i) {
    if (type == BFLOAT16) return from_bits((uint32_t)((const uint16_t *)scales)[i] << 16);
    if (type == FLOAT32) return ((const float *)scales)[i];
    if (type == EXPONENT) return from_bits((uint32_t)((const uint8_t *)scales)[i] << 23);
    const uint32_t half = ((const uint16_t *)scales)[i];
    return from_bits((half & 0x8000) << 16 | (half & 0x7FFF) << 13) * 0x1p112f;
}

// Eight codes fill `bits` bytes. The first four lie in the first word, and the rest in the last.
static inline __attribute__((always_inline)) void unpack_as(
    const int bits, const int is_mxfp4, const Quantized *m, int64_t first, int64_t count, float *out
) {
    const int size = bits < 4 ? bits : 4, skipped = 8 * (bits - size);
    const Bits is_last = {0, 0, 0, 0, ~0u, ~0u, ~0u, ~0u};
    const Bits shifts = (Bits){0, 1, 2, 3, 4, 5, 6, 7} * bits - (is_last & skipped);
    const int64_t group_size = m->group_size, type = m->scale_type;
    const int64_t ahead = ROWS_AHEAD * m->columns / 8 * bits;
    const uint8_t *codes = m->codes + first / 8 * bits;
    for (int64_t group = first >> __builtin_ctzll(group_size); count > 0; group++) {
        const float scale = scale_at(m->scales, type, group);
        const float bias = is_mxfp4 ? 0 : scale_at(m->biases, type, group);
        __builtin_prefetch(codes + ahead);
        for (int64_t done = 0; done < group_size; done += 32, count -= 32)
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++, codes += bits, out += 8) {
                uint32_t word = 0, last = 0;
                memcpy(&word, codes, size);
                memcpy(&last, codes + bits - size, size);
                const Bits both = skipped ? (word & ~is_last) | (last & is_last) : word + (Bits){0};
                const Bits code = both >> shifts & ((1 << bits) - 1);
                if (is_mxfp4) {  // The constant lists twice each magnitude.
                    const Bits twice = 0xC8643210 >> 4 * (code & 7) & 15;
                    const Weights value = __builtin_convertvector((Codes)twice, Weights);
                    *(Weights *)out = (Weights)((Bits)value | code >> 3 << 31) * (scale / 2);
                } else {
                    *(Weights *)out = __builtin_convertvector((Codes)code, Weights) * scale + bias;
                }
            }
    }
}

// Whole groups of one row. Each width is compiled apart.
static void unpack(const Quantized *m, int64_t row, int64_t column, int64_t count, float *out) {
    const int64_t first = row * m->columns + column;
#define WIDTH(n) case n: unpack_as(n, 0, m, first, count, out); break;
    if (m->scale_type == EXPONENT) unpack_as(4, 1, m, first, count, out);
    else switch (m->bits) { WIDTH(2) WIDTH(3) WIDTH(4) WIDTH(5) WIDTH(6) WIDTH(8) }
}

// On x86 the compiler would read the memory again in each product, and the loads would be the limit.
static inline floats load_once(const float *address) {
    floats loaded = *(const floats *)address;
#ifdef __x86_64__
    __asm__ volatile("" : "+v"(loaded));
#endif
    return loaded;
}

// The sum of each vector's lanes, with fewer shuffles than one at a time would take.
static inline __attribute__((always_inline)) Four total_of_each(
    floats a, floats b, floats c, floats d
) {
    const floats whole[4] = {a, b, c, d};
    Four v[4] = {0};
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < LANES; j += 4)
            v[i] += (Four){whole[i][j], whole[i][j + 1], whole[i][j + 2], whole[i][j + 3]};
    const Four ab = (Four){v[0][0], v[1][0], v[0][1], v[1][1]} +
                    (Four){v[0][2], v[1][2], v[0][3], v[1][3]};
    const Four cd = (Four){v[2][0], v[3][0], v[2][1], v[3][1]} +
                    (Four){v[2][2], v[3][2], v[2][3], v[3][3]};
    return (Four){ab[0], ab[1], cd[0], cd[1]} + (Four){ab[2], ab[3], cd[2], cd[3]};
}

// The dot products of a few rows of the input with each row of a strip.
static inline __attribute__((always_inline)) void dot_tile(
    const int rows, const float *x, const float *strip, int64_t depth, Sums y
) {
    floats sums[DOT_ROWS][STRIP] = {0};
    for (int64_t k = 0; k < depth; k += LANES) {
        floats inputs[DOT_ROWS];
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) inputs[r] = load_once(x + r * STRIDE + k);
#pragma GCC unroll 4
        for (int c = 0; c < STRIP; c++) {
            const floats weights = load_once(strip + c * STRIDE + k);
#pragma GCC unroll 6
            for (int r = 0; r < rows; r++) sums[r][c] += inputs[r] * weights;
        }
    }
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
        const Four totals = total_of_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
        float *row = y.start + r * y.stride;
        if (y.columns == STRIP) *(Four *)row = y.is_begun ? *(Four *)row + totals : totals;
        else for (int c = 0; c < y.columns; c++) row[c] = (y.is_begun ? row[c] : 0) + totals[c];
    }
}

static __attribute__((noinline)) void block_times_strip(
    int64_t rows, const float *x, const float *strip, int64_t depth, Sums y
) {
#define DOTS(n) case n: if (n <= DOT_ROWS) dot_tile(n, x, strip, depth, y); break;
    for (; rows > 0; rows -= DOT_ROWS, x += DOT_ROWS * STRIDE, y.start += DOT_ROWS * y.stride)
        switch (least(rows, DOT_ROWS)) { DOTS(1) DOTS(2) DOTS(3) DOTS(4) DOTS(5) DOTS(6) }
}

// This thread's share of so many things, in whole units.
static void share(int64_t count, int64_t unit, int64_t *first, int64_t *end) {
    const int64_t me = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t units = (count + unit - 1) / unit;
    *first = units * me / threads * unit, *end = least(count, units * (me + 1) / threads * unit);
}

static void forward(const float *x, const Quantized *m, float *y, int64_t height, float *block) {
    float strip[STRIP * STRIDE] __attribute__((aligned(64)));
    int64_t first, end;
    share(m->rows, 4 * STRIP, &first, &end);
    for (int64_t k = 0; k < m->columns && first < end; k += BLOCK_DEPTH) {
        const int64_t depth = least(BLOCK_DEPTH, m->columns - k);
        copy_block(block, x + k, m->columns, height, depth);
        for (int64_t row = first; row < end; row += STRIP) {
            for (int c = 0; c < STRIP; c++)
                unpack(m, least(row + c, end - 1), k, depth, strip + c * STRIDE);
            const Sums sums = {y + row, m->rows, least(STRIP, end - row), k > 0};
            block_times_strip(height, block, strip, depth, sums);
        }
    }
}

static void transposed(const float *x, const Quantized *m, float *y, int64_t height, float *block) {
    float piece[PIECE_ROWS * PIECE_STRIDE] __attribute__((aligned(64)));
    int64_t first, end;
    share(m->columns, m->group_size, &first, &end);
    for (int64_t k = 0; k < m->rows && first < end; k += PIECE_ROWS) {
        const int64_t depth = least(PIECE_ROWS, m->rows - k);
        copy_block(block, x + k, m->rows, height, depth);
        for (int64_t column = first; column < end; column += PIECE_COLUMNS) {
            const int64_t width = least(PIECE_COLUMNS, end - column);
            for (int64_t row = 0; row < depth; row++)
                unpack(m, k + row, column, width, piece + row * PIECE_STRIDE);
            for (int64_t p = 0; p < width; p += PANEL) {
                const Sums sums = {y + column + p, m->columns, PANEL, k > 0};
                block_times_panel(height, block, piece + p, PIECE_STRIDE, depth, sums);
            }
        }
    }
}

void multiply_quantized(
    const float *x, const Quantized *m, float *y, int64_t rows, int64_t threaded
) {
    const int64_t inputs = m->transposed ? m->rows : m->columns;
    const int64_t outputs = m->transposed ? m->columns : m->rows;
#pragma omp parallel if (threaded && rows * inputs * outputs > WORTH_THREADS)
    {
        float block[BLOCK_ROWS * STRIDE] __attribute__((aligned(64)));
        for (int64_t top = 0; top < rows; top += BLOCK_ROWS)
            (m->transposed ? transposed : forward)(
                x + top * inputs, m, y + top * outputs, least(BLOCK_ROWS, rows - top), block
            );
    }
}
