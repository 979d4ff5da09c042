// What the kernels share. Plain loops, which the compiler vectorizes.

#include <stdint.h>

enum { WORTH_THREADS = 1 << 15 };  // Multiplications.

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline float dot(const float *x, const float *y, int64_t size) {
    float sum = 0;
    for (int64_t i = 0; i < size; i++) sum += x[i] * y[i];
    return sum;
}

// y += weights @ rows. Four rows at a time, so that y is loaded and stored less often.
static inline void add_rows(
    float *restrict y, const float *weights, const float *rows, int64_t count, int64_t size
) {
    for (; count >= 4; count -= 4, weights += 4, rows += 4 * size)
        for (int64_t i = 0; i < size; i++)
            y[i] += weights[0] * rows[i] + weights[1] * rows[size + i] +
                    weights[2] * rows[2 * size + i] + weights[3] * rows[3 * size + i];
    for (; count > 0; count--, weights++, rows += size)
        for (int64_t i = 0; i < size; i++) y[i] += weights[0] * rows[i];
}
