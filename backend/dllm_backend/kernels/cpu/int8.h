// How both kernels for int8 weights round their inputs.
#include "matrix.h"

#define MIN_PEAK 1e-12f  // a row of zeros still needs a step

// Returns the row's step. Its magnitudes add up to at most 2^24 steps, so no sum overflows.
static inline float round_row(const float *x, int16_t *rounded, i64 size) {
    float peak = MIN_PEAK, total = 0;
#pragma omp simd reduction(max : peak) reduction(+ : total)
    for (i64 i = 0; i < size; i++) {
        peak = fabsf(x[i]) > peak ? fabsf(x[i]) : peak;
        total += fabsf(x[i]);
    }
    float to_fit = peak / INT16_MAX, to_add_up = total / (1 << 24);
    float step = to_fit > to_add_up ? to_fit : to_add_up;  // in this order, NaN stays NaN
    if (isfinite(step))
#pragma omp simd
        for (i64 i = 0; i < size; i++) rounded[i] = rintf(x[i] / step);
    return step;
}
