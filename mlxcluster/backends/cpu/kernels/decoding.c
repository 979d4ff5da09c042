// What lies between the products of a decoding step.

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "vectors.h"

enum { KEYS_AT_ONCE = 128 };

// To about 1e-6, as 2^n times a series for 2^r, with r within 1/2. libm's is a call for each value.
static inline float exponential(float x) {
    float y = x * 1.442695041f;
    y = y < -126 ? -126 : y > 126 ? 126 : y;
    const int32_t biased_n = (int32_t)(y + 127.5f);
    const float r = (y - (float)(biased_n - 127)) * 0.6931471806f;
    float series = 1;
    for (int k = 7; k > 0; k--) series = 1 + series * r * (1.0f / k);
    const union { int32_t bits; float value; } power = {biased_n << 23};
    return y > -60 ? series * power.value : 0;  // Nothing comes near a slow, subnormal number.
}

void rms_norm(
    const float *x, const float *weight, float *y, int64_t rows, int64_t size, float eps
) {
    for (int64_t r = 0; r < rows; r++, x += size, y += size) {
        const float scale = 1 / sqrtf(dot(x, x, size) / size + eps);
        for (int64_t i = 0; i < size; i++) y[i] = x[i] * scale * weight[i];
    }
}

void swiglu(const float *gate, const float *x, float *restrict y, int64_t size) {
    for (int64_t i = 0; i < size; i++) y[i] = gate[i] / (1 + exponential(-gate[i])) * x[i];
}

// Turns each pair of features that lie half a head apart. The sines' first half is negated.
void rotate(
    const float *x_nhd, const float *cos_nd, const float *sin_nd, float *restrict y_nhd,
    int64_t n, int64_t h, int64_t d
) {
    for (int64_t token = 0; token < n; token++, cos_nd += d, sin_nd += d)
        for (int64_t head = 0; head < h; head++, x_nhd += d, y_nhd += d)
            for (int64_t i = 0, j = d / 2; j < d; i++, j++) {
                y_nhd[i] = x_nhd[i] * cos_nd[i] + x_nhd[j] * sin_nd[i];
                y_nhd[j] = x_nhd[j] * cos_nd[j] + x_nhd[i] * sin_nd[j];
            }
}

// A softmax that is under way (Milakov and Gimelshein, 2018), and its weighted sum of values.
typedef struct {
    float peak, total, *mixed;
} Softmax;

static inline __attribute__((always_inline)) void absorb_keys(
    Softmax *s, const float *query, const float *keys, const float *values, int64_t count, int64_t d
) {
    const float scale = 1 / sqrtf(d);
    for (; count > 0; count -= KEYS_AT_ONCE, keys += KEYS_AT_ONCE * d, values += KEYS_AT_ONCE * d) {
        const int64_t some = least(count, KEYS_AT_ONCE);
        float weights[KEYS_AT_ONCE], peak = s->peak, total = 0;
        for (int64_t j = 0; j < some; j++) {
            weights[j] = scale * dot(query, keys + j * d, d);
            peak = weights[j] > peak ? weights[j] : peak;
        }
        for (int64_t j = 0; j < some; j++) total += weights[j] = exponential(weights[j] - peak);
        const float fade = exponential(s->peak - peak);
        for (int64_t i = 0; i < d; i++) s->mixed[i] *= fade;
        add_rows(s->mixed, weights, values, some, d);
        s->peak = peak, s->total = s->total * fade + total;
    }
}

// With the usual sizes of a head as constants, its loops unroll into a few vector instructions.
static void absorb(
    Softmax *s, const float *query, const float *keys, const float *values, int64_t count, int64_t d
) {
    if (d == 64) absorb_keys(s, query, keys, values, count, 64);
    else if (d == 128) absorb_keys(s, query, keys, values, count, 128);
    else absorb_keys(s, query, keys, values, count, d);
}

// Each of n tokens attends to its prompt's keys, and to the first `own` of its row's. Cell
// p * g + i is row i of prompt p. Axes are as in lm/mixers.py, with c for a row's capacity.
void attend(
    const float *q_nhrd, const float *keys_phld, const float *values_phld,
    const float *keys_pghcd, const float *values_pghcd, const int32_t *cells_n,
    const int32_t *lengths_p, float *out_nhrd,
    int64_t n, int64_t g, int64_t h, int64_t r, int64_t d, int64_t l, int64_t c, int64_t own
) {
#pragma omp parallel for collapse(3) if (n * h * r * (l + own) * d > WORTH_THREADS)
    for (int64_t head = 0; head < h; head++)
        for (int64_t token = 0; token < n; token++)
            for (int64_t j = 0; j < r; j++) {
                const int64_t p = cells_n[token] / g, at = ((token * h + head) * r + j) * d;
                const int64_t shared = (p * h + head) * l * d;
                const int64_t row = (cells_n[token] * h + head) * c * d;
                Softmax s = {-INFINITY, 0, memset(out_nhrd + at, 0, d * sizeof(float))};
                absorb(&s, q_nhrd + at, keys_phld + shared, values_phld + shared, lengths_p[p], d);
                absorb(&s, q_nhrd + at, keys_pghcd + row, values_pghcd + row, own, d);
                for (int64_t i = 0; i < d; i++) s.mixed[i] /= s.total;
            }
}
