// What lies between the products of a decoding step.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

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

// Turns scores into the softmax's terms, and gives their sum.
static inline float exponentiate(float *scores, int64_t count) {
    float peak = scores[0], total = 0;
    for (int64_t j = 0; j < count; j++) peak = scores[j] > peak ? scores[j] : peak;
    for (int64_t j = 0; j < count; j++) total += scores[j] = exponential(scores[j] - peak);
    return total;
}

// One query. The keys and values of its head are `stride` floats apart from slot to slot.
static inline __attribute__((always_inline)) void attend_once(
    const float *query, const float *keys, const float *values, const int32_t *slots, int64_t count,
    int64_t stride, int64_t d, float *restrict scores, float *restrict out
) {
    const float scale = 1 / sqrtf(d);
    for (int64_t j = 0; j < count; j++) scores[j] = scale * dot(query, keys + slots[j] * stride, d);
    const float total = exponentiate(scores, count);
    float mixed[d];
    memset(mixed, 0, sizeof mixed);
    for (int64_t j = 0; j < count; j++)
        for (int64_t i = 0; i < d; i++) mixed[i] += scores[j] * values[slots[j] * stride + i];
    for (int64_t i = 0; i < d; i++) out[i] = mixed[i] / total;
}

// Token t attends to `counts[t]` slots, which are listed in `slots` from `firsts[t]` on. Axes: n
// token, h head of keys, r query heads for each, d feature, s slot.
void attend(
    const float *q_nhrd, const float *keys_shd, const float *values_shd, const int32_t *slots,
    const int32_t *firsts_n, const int32_t *counts_n, float *out_nhrd,
    int64_t n, int64_t h, int64_t r, int64_t d, int64_t longest
) {
#pragma omp parallel if (n * h * r * longest * d > WORTH_THREADS)
    {
        float *scores = malloc(longest * sizeof(float));
#pragma omp for collapse(3) schedule(dynamic, 4)
        for (int64_t head = 0; head < h; head++)
            for (int64_t t = 0; t < n; t++)
                for (int64_t j = 0; j < r; j++) {
                    const int64_t at = ((t * h + head) * r + j) * d, count = counts_n[t];
                    const float *q = q_nhrd + at, *k = keys_shd + head * d, *v = values_shd + head * d;
                    const int32_t *own = slots + firsts_n[t];
                    float *out = out_nhrd + at;
                    // With the usual sizes as constants, the loops unroll into vector instructions.
                    if (d == 64) attend_once(q, k, v, own, count, h * d, 64, scores, out);
                    else if (d == 128) attend_once(q, k, v, own, count, h * d, 128, scores, out);
                    else attend_once(q, k, v, own, count, h * d, d, scores, out);
                }
        free(scores);
    }
}
