// A stride is the distance between rows, in elements of `bytes`. Within a row they are contiguous.
#include "common.h"

static inline float norm_scale(const void *x, i64 size, i64 bytes, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 i = 0; i < size; i++) squares += load_one(x, i, bytes) * load_one(x, i, bytes);
    return 1 / sqrtf(squares / size + eps);
}

// x, out: [rows, size].
void rms_norm(const char *x, void *out, const void *weight, i64 rows, i64 size, i64 bytes, float eps) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
    for (i64 start = 0; start < rows * size; start += size) {
        const float scale = norm_scale(x + start * bytes, size, bytes, eps);
#pragma omp simd
        for (i64 i = 0; i < size; i++)
            store_one(out, start + i, bytes, load_one(x, start + i, bytes) * scale * load_one(weight, i, bytes));
    }
}

// x: [rows, heads, size], turned in place; cos, sin: [rows, pairs]; weight: [heads, size] or null.
void rotate(char *x, i64 stride, const float *cos, const float *sin, const void *weight, i64 rows,
            i64 heads, i64 size, i64 pairs, i64 bytes, float eps) {
#pragma omp parallel for if (rows * heads * size > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++)
        for (i64 head = 0; head < heads; head++) {
            char *own = x + (row * stride + head * size) * bytes;
            const float *c = cos + row * pairs, *s = sin + row * pairs;
            const float scale = weight ? norm_scale(own, size, bytes, eps) : 1;
            float wide[size];
            for (i64 i = 0; i < size; i++) wide[i] = load_one(own, i, bytes) * scale;
            if (weight)
                for (i64 i = 0; i < size; i++) wide[i] *= load_one(weight, head * size + i, bytes);
#pragma omp simd
            for (i64 i = 0; i < pairs; i++) {
                float a = wide[i], b = wide[pairs + i];
                wide[i] = a * c[i] - b * s[i];
                wide[pairs + i] = b * c[i] + a * s[i];
            }
            for (i64 i = 0; i < size; i++) store_one(own, i, bytes, wide[i]);
        }
}

// It vectorizes only where `bytes` is a constant.
static inline __attribute__((always_inline)) void gate_row(const void *x, void *out, i64 size, i64 bytes) {
#pragma omp simd
    for (i64 i = 0; i < size; i++) {
        const float gate = load_one(x, i, bytes), up = load_one(x, size + i, bytes);
        const float small = exp_negative(-fabsf(gate));
        store_one(out, i, bytes, gate * (gate < 0 ? small : 1) / (1 + small) * up);
    }
}

// x: [rows, 2 * size], gates before ups; out: [rows, size].
void silu_gated(const char *x, char *out, i64 rows, i64 size, i64 bytes) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
    for (i64 start = 0; start < rows * size * bytes; start += size * bytes) {
        if (bytes == 4) gate_row(x + 2 * start, out + start, size, 4);
        else gate_row(x + 2 * start, out + start, size, 2);
    }
}
