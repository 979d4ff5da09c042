// A linear layer on float32 rows, whose matrix is stored as bfloat16, and widened in registers.
//
// The matrix lies in panels of 2 * LANES columns, each contiguous. A row of a panel is LANES
// words, and a word holds a weight of column j in its low half and of j + LANES in its high one.

#include <omp.h>
#include <stdint.h>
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

const int32_t lanes = LANES;

typedef struct {
    float *start;
    int64_t stride, columns;
    int is_begun;  // Whether an earlier block has left its sums here.
} Sums;

static inline __attribute__((always_inline)) void tile(
    const int rows, const float *x, const uint32_t *weights, int64_t depth, Sums y
) {
    floats left[TILE_ROWS] = {0}, right[TILE_ROWS] = {0};
    for (int64_t k = 0; k < depth; k++, weights += LANES) {
        __builtin_prefetch(weights + PREFETCH_WORDS);
        words pair = *(const words *)weights;
        floats low = (floats)(pair << 16), high = (floats)(pair & 0xFFFF0000u);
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
static void block_times_panel(
    int64_t rows, const float *x, const uint32_t *weights, int64_t depth, Sums y
) {
#define HEIGHT(n) \
    case n: if (n <= TILE_ROWS) tile(n, x, weights, depth, y); break;
    for (; rows > 0; rows -= TILE_ROWS, x += TILE_ROWS * STRIDE, y.start += TILE_ROWS * y.stride)
        switch (least(rows, TILE_ROWS)) {
            HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6)
            HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)
        }
}

// A thread takes a range of the panels. Where that leaves each too few, teams divide the rows.
static void multiply(
    const float *x, const uint32_t *weights, float *y, int64_t rows, int64_t inputs, int64_t outputs,
    int64_t threaded
) {
    const int64_t panels = (outputs + PANEL - 1) / PANEL;
    const int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
#pragma omp parallel if (threaded && rows * inputs * outputs > WORTH_THREADS)
    {
        float block[BLOCK_ROWS * STRIDE] __attribute__((aligned(64)));
        const int64_t me = omp_get_thread_num(), threads = omp_get_num_threads();
        int64_t teams = 1;
        while (threads % (2 * teams) == 0 && 2 * teams <= blocks && panels < 3 * threads / teams)
            teams *= 2;
        const int64_t mates = threads / teams, place = me % mates;
        const int64_t first = panels * place / mates, last = panels * (place + 1) / mates;

        for (int64_t b = me / mates; b < blocks && first < last; b += teams) {
            const int64_t top = b * BLOCK_ROWS, height = least(BLOCK_ROWS, rows - top);
            for (int64_t k = 0; k < inputs; k += BLOCK_DEPTH) {
                const int64_t depth = least(BLOCK_DEPTH, inputs - k);
                for (int64_t r = 0; r < height; r++)
                    memcpy(block + r * STRIDE, x + (top + r) * inputs + k, depth * sizeof(float));
                for (int64_t p = first; p < last; p++) {
                    const int64_t columns = least(PANEL, outputs - p * PANEL);
                    const uint32_t *panel = weights + (p * inputs + k) * LANES;
                    Sums sums = {y + top * outputs + p * PANEL, outputs, columns, k > 0};
                    block_times_panel(height, block, panel, depth, sums);
                }
            }
        }
    }
}

// All that stays the same between a layer's calls, since Python pays for each argument.
typedef struct {
    const uint32_t *panels;
    const float *bias, *down_ri, *up_ro;
    int64_t inputs, outputs, rank, threaded;
} Dense;

// y = x @ weight.T + bias + x @ down.T @ up
void dense(const Dense *layer, const float *x, float *y, int64_t rows) {
    const int64_t inputs = layer->inputs, outputs = layer->outputs, rank = layer->rank;
    multiply(x, layer->panels, y, rows, inputs, outputs, layer->threaded);
#pragma omp parallel for if (layer->threaded && rows * rank * (inputs + outputs) > WORTH_THREADS)
    for (int64_t r = 0; r < rows; r++) {
        float low[4], one = 1;
        if (layer->bias) add_rows(y + r * outputs, &one, layer->bias, 1, outputs);
        for (int64_t first = 0; first < rank; first += 4) {
            const int64_t some = least(rank - first, 4);
            for (int64_t j = 0; j < some; j++)
                low[j] = dot(x + r * inputs, layer->down_ri + (first + j) * inputs, inputs);
            add_rows(y + r * outputs, low, layer->up_ro + first * outputs, some, outputs);
        }
    }
}
