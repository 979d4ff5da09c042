// A linear layer on float32 rows, whose matrix is quantized, or bfloat16 and widened in registers.
//
// The latter lies in panels of 2 * LANES columns, each contiguous. A row of a panel is LANES
// words, and a word holds a weight of column j in its low half and of j + LANES in its high one.

#include <omp.h>
#include <stdint.h>

#include "quantized.h"
#include "tiles.h"

const int32_t lanes = LANES;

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
                copy_block(block, x + top * inputs + k, inputs, height, depth);
                for (int64_t p = first; p < last; p++) {
                    const int64_t columns = least(PANEL, outputs - p * PANEL);
                    const uint32_t *panel = weights + (p * inputs + k) * LANES;
                    Sums sums = {y + top * outputs + p * PANEL, outputs, columns, k > 0};
                    block_times_panel(height, block, panel, LANES, depth, sums);
                }
            }
        }
    }
}

// All that stays the same between a layer's calls, since Python pays for each argument.
typedef struct {
    const uint32_t *panels;
    const Quantized *quantized;  // In their place.
    const float *bias, *down_ri, *up_ro;
    int64_t inputs, outputs, rank, threaded;
} Dense;

// y = x @ weight.T + bias + x @ down.T @ up
void dense(const Dense *layer, const float *x, float *y, int64_t rows) {
    const int64_t inputs = layer->inputs, outputs = layer->outputs, rank = layer->rank;
    if (layer->quantized) multiply_quantized(x, layer->quantized, y, rows, layer->threaded);
    else multiply(x, layer->panels, y, rows, inputs, outputs, layer->threaded);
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
