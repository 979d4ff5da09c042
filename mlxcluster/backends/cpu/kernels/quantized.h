// A matrix in MLX's quantized layout: each row is a stream of codes, in groups that share a scale.

#include <stdint.h>

enum { FLOAT32, BFLOAT16, FLOAT16, EXPONENT };  // The last means mxfp4, which has no biases.

typedef struct {
    const uint8_t *codes;
    const void *scales, *biases;
    int64_t rows, columns, bits, group_size, scale_type, transposed;
} Quantized;

// y = x @ matrix.T, or x @ matrix if it is `transposed`.
void multiply_quantized(
    const float *x, const Quantized *matrix, float *y, int64_t rows, int64_t threaded
);
