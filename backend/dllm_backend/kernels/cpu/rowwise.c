// A stride is the distance between rows, in elements of `bytes`. Within a row they are contiguous.
#include "gating.h"

// These loops vectorize only where `bytes` is a constant, so each is inlined once per type.
#define INLINE_PER_TYPE static inline __attribute__((always_inline))

INLINE_PER_TYPE float norm_scale(const void *x, i64 size, i64 bytes, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 i = 0; i < size; i++) squares += load_one(x, i, bytes) * load_one(x, i, bytes);
    return 1 / sqrtf(squares / size + eps);
}

INLINE_PER_TYPE float normed(const void *x, const void *weight, i64 index, i64 bytes, float scale) {
    return load_one(x, index, bytes) * scale * load_one(weight, index, bytes);
}

INLINE_PER_TYPE void norm_row(const void *x, void *out, const void *weight, i64 size, i64 bytes, float eps) {
    const float scale = norm_scale(x, size, bytes, eps);
#pragma omp simd
    for (i64 i = 0; i < size; i++) store_one(out, i, bytes, normed(x, weight, i, bytes, scale));
}

// x, out: [rows, size].
void rms_norm(const char *x, char *out, const void *weight, i64 rows, i64 size, i64 bytes, float eps) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
    for (i64 start = 0; start < rows * size * bytes; start += size * bytes) {
        if (bytes == 4) norm_row(x + start, out + start, weight, size, 4, eps);
        else norm_row(x + start, out + start, weight, size, 2, eps);
    }
}

INLINE_PER_TYPE void store_rotated(void *x, i64 i, i64 pairs, i64 bytes, float a, float b, float cos, float sin) {
    store_one(x, i, bytes, a * cos - b * sin);
    store_one(x, pairs + i, bytes, b * cos + a * sin);
}

// It has two loops, since one that tested `weight` would not vectorize.
INLINE_PER_TYPE void rotate_head(void *x, const float *cos, const float *sin, const void *weight,
                             i64 size, i64 pairs, i64 bytes, float eps) {
    if (!weight) {
#pragma omp simd
        for (i64 i = 0; i < pairs; i++) {
            const float a = load_one(x, i, bytes), b = load_one(x, pairs + i, bytes);
            store_rotated(x, i, pairs, bytes, a, b, cos[i], sin[i]);
        }
        return;
    }
    const float scale = norm_scale(x, size, bytes, eps);
#pragma omp simd
    for (i64 i = 0; i < pairs; i++) {
        const float a = normed(x, weight, i, bytes, scale), b = normed(x, weight, pairs + i, bytes, scale);
        store_rotated(x, i, pairs, bytes, a, b, cos[i], sin[i]);
    }
    for (i64 i = 2 * pairs; i < size; i++) store_one(x, i, bytes, normed(x, weight, i, bytes, scale));
}

// x: [rows, heads, size], rotated in place; cos, sin: [rows, pairs]; weight: [heads, size] or null.
void rotate(char *x, i64 stride, const float *cos, const float *sin, const char *weight, i64 rows,
            i64 heads, i64 size, i64 pairs, i64 bytes, float eps) {
#pragma omp parallel for if (rows * heads * size > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++)
        for (i64 head = 0; head < heads; head++) {
            char *own = x + (row * stride + head * size) * bytes;
            const char *gains = weight ? weight + head * size * bytes : NULL;
            const float *c = cos + row * pairs, *s = sin + row * pairs;
            if (bytes == 4) rotate_head(own, c, s, gains, size, pairs, 4, eps);
            else rotate_head(own, c, s, gains, size, pairs, 2, eps);
        }
}

// x: [rows, 2 * size], gates before ups; out: [rows, size].
void gated(const char *x, char *out, i64 rows, i64 size, i64 bytes, i64 is_gelu) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
    for (i64 start = 0; start < rows * size * bytes; start += size * bytes) {
        if (bytes == 4) gate_row(x + 2 * start, out + start, size, 4, is_gelu);
        else gate_row(x + 2 * start, out + start, size, 2, is_gelu);
    }
}
