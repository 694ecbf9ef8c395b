// A gated MLP's activation. Both kinds are a gate times a sigmoid, since tanh is one too.
#pragma once
#include "common.h"

// x: [2 * size], gates before ups. It vectorizes only where `bytes` is a constant.
static inline __attribute__((always_inline)) void
gate_row(const void *x, void *out, i64 size, i64 bytes, int is_gelu) {
    const float linear = is_gelu ? 1.5957691216f : 1, cubic = is_gelu ? 0.0713548163f : 0;
#pragma omp simd
    for (i64 i = 0; i < size; i++) {
        const float gate = load_one(x, i, bytes), up = load_one(x, size + i, bytes);
        const float small = exp_negative(-fabsf(gate * (linear + cubic * gate * gate)));
        store_one(out, i, bytes, gate * (gate < 0 ? small : 1) / (1 + small) * up);
    }
}
