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

// Attention takes so many queries at once, one in each lane of a vector.
enum { QUERIES = 16, HALF = QUERIES / 2, AT_ONCE = 4 };
typedef float Half __attribute__((vector_size(4 * HALF), aligned(4)));

typedef struct {
    const float *keys, *values;  // Of one head, `stride` floats apart from slot to slot.
    int64_t stride, d;
    int64_t queries, shared, longest;  // All the queries see the same `shared` first slots.
    const int32_t *slots[QUERIES];
    int64_t counts[QUERIES], at[QUERIES];  // `at` is the query's place in the input and the output.
} Tile;

// Fills the first `shared` rows of scores. Each key is read once for all the queries.
static void score_shared(const Tile *t, const float *q, float (*scores)[QUERIES]) {
    float by_feature[t->d][QUERIES];
    for (int64_t i = 0; i < t->d; i++)
        for (int64_t lane = 0; lane < QUERIES; lane++)
            by_feature[i][lane] = lane < t->queries ? q[t->at[lane] + i] : 0;
    for (int64_t j = 0; j < t->shared; j += AT_ONCE) {
        const float *keys[AT_ONCE];
        Half sums[AT_ONCE][2] = {};
        for (int k = 0; k < AT_ONCE; k++) keys[k] = t->keys + t->slots[0][j + k] * t->stride;
        for (int64_t i = 0; i < t->d; i++)
            for (int k = 0; k < AT_ONCE; k++)
                for (int h = 0; h < 2; h++) sums[k][h] += keys[k][i] * ((Half *)by_feature[i])[h];
        memcpy(scores[j], sums, sizeof sums);
    }
}

// Sets the outputs to the weighted sums of the first `shared` values.
static void mix_shared(const Tile *t, float (*weights)[QUERIES], float *out) {
    for (int64_t i = 0; i < t->d; i += AT_ONCE) {
        Half sums[AT_ONCE][2] = {};
        for (int64_t j = 0; j < t->shared; j++) {
            const float *value = t->values + t->slots[0][j] * t->stride + i;
            for (int k = 0; k < AT_ONCE; k++)
                for (int h = 0; h < 2; h++) sums[k][h] += value[k] * ((Half *)weights[j])[h];
        }
        float by_feature[AT_ONCE][QUERIES];
        memcpy(by_feature, sums, sizeof sums);
        for (int64_t lane = 0; lane < t->queries; lane++)
            for (int k = 0; k < AT_ONCE; k++) out[t->at[lane] + i + k] = by_feature[k][lane];
    }
}

// With `d` as a constant, the loops over features unroll into a few vector instructions.
static inline __attribute__((always_inline)) void attend_tile(
    const Tile *t, int64_t d, const float *q, float (*scores)[QUERIES], float *out
) {
    if (t->shared) score_shared(t, q, scores);
    for (int64_t j = t->shared; j < t->longest; j++)
        for (int64_t lane = 0; lane < QUERIES; lane++) scores[j][lane] = -1e30f;
    for (int64_t lane = 0; lane < t->queries; lane++)
        for (int64_t j = t->shared; j < t->counts[lane]; j++)
            scores[j][lane] = dot(q + t->at[lane], t->keys + t->slots[lane][j] * t->stride, d);

    const float scale = 1 / sqrtf(d);
    float peaks[QUERIES], totals[QUERIES] = {};
    memcpy(peaks, scores[0], sizeof peaks);
    for (int64_t j = 0; j < t->longest; j++)
#pragma omp simd
        for (int64_t lane = 0; lane < QUERIES; lane++)
            peaks[lane] = scores[j][lane] > peaks[lane] ? scores[j][lane] : peaks[lane];
    for (int64_t j = 0; j < t->longest; j++)
#pragma omp simd
        for (int64_t lane = 0; lane < QUERIES; lane++)
            totals[lane] += scores[j][lane] = exponential(scale * (scores[j][lane] - peaks[lane]));

    if (t->shared) mix_shared(t, scores, out);
    for (int64_t lane = 0; lane < t->queries; lane++) {
        float mixed[d];
        for (int64_t i = 0; i < d; i++) mixed[i] = t->shared ? out[t->at[lane] + i] : 0;
        for (int64_t j = t->shared; j < t->counts[lane]; j++) {
            const float *value = t->values + t->slots[lane][j] * t->stride;
            for (int64_t i = 0; i < d; i++) mixed[i] += scores[j][lane] * value[i];
        }
        for (int64_t i = 0; i < d; i++) out[t->at[lane] + i] = mixed[i] / totals[lane];
    }
}

static int64_t common_prefix(const int32_t *a, const int32_t *b, int64_t most) {
    int64_t length = a == b ? most : 0;
    while (length < most && a[length] == b[length]) length++;
    return length;
}

// Token i attends to `counts_n[i]` slots, which are listed in `slots` from `firsts_n[i]` on.
// Axes: n token, h head of keys, r query heads for each, d feature, s slot.
void attend(
    const float *q_nhrd, const float *keys_shd, const float *values_shd, const int32_t *slots,
    const int32_t *firsts_n, const int32_t *counts_n, float *out_nhrd,
    int64_t n, int64_t h, int64_t r, int64_t d, int64_t longest
) {
#pragma omp parallel if (n * h * r * longest * d > WORTH_THREADS)
    {
        float (*scores)[QUERIES] = malloc(longest * sizeof *scores);
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t head = 0; head < h; head++)
            for (int64_t first = 0; first < n * r; first += QUERIES) {
                Tile t = {keys_shd + head * d, values_shd + head * d, h * d, d};
                t.queries = least(QUERIES, n * r - first);
                t.shared = t.queries > 2 && d % AT_ONCE == 0 ? longest : 0;
                for (int64_t lane = 0; lane < t.queries; lane++) {
                    const int64_t token = (first + lane) / r, count = counts_n[token];
                    t.slots[lane] = slots + firsts_n[token], t.counts[lane] = count;
                    t.at[lane] = ((token * h + head) * r + (first + lane) % r) * d;
                    t.shared = common_prefix(t.slots[0], t.slots[lane], least(t.shared, count));
                    t.longest = count > t.longest ? count : t.longest;
                }
                t.shared -= t.shared % AT_ONCE;
                if (d == 64) attend_tile(&t, 64, q_nhrd, scores, out_nhrd);
                else if (d == 128) attend_tile(&t, 128, q_nhrd, scores, out_nhrd);
                else attend_tile(&t, d, q_nhrd, scores, out_nhrd);
            }
        free(scores);
    }
}
