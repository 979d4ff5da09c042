// The inner loop of a product: a few rows of the input times a panel of 2 * LANES columns.

#include <string.h>

#include "vectors.h"

// A tile's sums, two vectors for each of its rows, must leave four registers free.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_ROWS = 6 };
#elif defined(__aarch64__)
enum { LANES = 4, TILE_ROWS = 12 };
#else
enum { LANES = 4, TILE_ROWS = 4 };
#endif

enum {
    PANEL = 2 * LANES,
    // A block of the input is copied, so that it stays in L2 and its rows fall in other sets of L1.
    BLOCK_ROWS = 96,
    BLOCK_DEPTH = 768,
    STRIDE = BLOCK_DEPTH + 16,
    PREFETCH_WORDS = 512,
};

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

typedef struct {
    float *start;
    int64_t stride, columns;
    int is_begun;  // Whether an earlier block has left its sums here.
} Sums;

// A panel's rows are `step` words apart. With a step of LANES they hold pairs of bfloat16, and with
// any other, floats.
static inline __attribute__((always_inline)) void tile(
    const int rows, const float *x, const void *panel, const int step, int64_t depth, Sums y
) {
    const uint32_t *weights = panel;
    floats left[TILE_ROWS] = {0}, right[TILE_ROWS] = {0};
    for (int64_t k = 0; k < depth; k++, weights += step) {
        floats low, high;
        if (step == LANES) {
            __builtin_prefetch(weights + PREFETCH_WORDS);
            words pair = *(const words *)weights;
            low = (floats)(pair << 16), high = (floats)(pair & 0xFFFF0000u);
        } else {
            low = ((const floats *)weights)[0], high = ((const floats *)weights)[1];
        }
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            left[r] += x[r * STRIDE + k] * low;
            right[r] += x[r * STRIDE + k] * high;
        }
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        float *row = y.start + r * y.stride, edge[PANEL];
        floats *out = (floats *)(y.columns == PANEL ? row : edge);
        if (y.columns < PANEL && y.is_begun) memcpy(edge, row, y.columns * sizeof(float));
        out[0] = y.is_begun ? out[0] + left[r] : left[r];
        out[1] = y.is_begun ? out[1] + right[r] : right[r];
        if (y.columns < PANEL) memcpy(row, edge, y.columns * sizeof(float));
    }
}

// Each height is compiled apart, since only then do the sums stay in registers.
static inline void block_times_panel(
    int64_t rows, const float *x, const void *panel, const int step, int64_t depth, Sums y
) {
#define HEIGHT(n) \
    case n: if (n <= TILE_ROWS) tile(n, x, panel, step, depth, y); break;
    for (; rows > 0; rows -= TILE_ROWS, x += TILE_ROWS * STRIDE, y.start += TILE_ROWS * y.stride)
        switch (least(rows, TILE_ROWS)) {
            HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6)
            HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)
        }
}

static inline void copy_block(
    float *block, const float *x, int64_t stride, int64_t height, int64_t depth
) {
    for (int64_t r = 0; r < height; r++)
        memcpy(block + r * STRIDE, x + r * stride, depth * sizeof(float));
}
