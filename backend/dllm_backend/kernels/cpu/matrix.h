// A packed matrix. Every matmul takes the same arguments, so a caller need not know the format.
#pragma once
#include "common.h"

// exact.c's weights, whose inputs are float32. With PAIRS both are bfloat16, and every two
// neighbours count as one element of four bytes.
enum { BFLOAT16, FLOAT32, PAIRS, FLOAT16 };

// Mirrors PackedMatrix in library.py. A kernel reads only the fields that its format has.
typedef struct Matrix Matrix;
struct Matrix {
    // x: [rows, inputs]; out: [rows, outputs]. With `adds`, which only the exact kernels take, the
    // result is added to what `out` holds.
    void (*multiply)(const Matrix *, const float *x, void *scratch, float *out, i64 rows, i64 adds);
    i64 inputs, outputs, kind;
    const void *values, *scales, *zeros;
    const float *row_scales;
    i64 words, group, bits, mantissa_bits, scale_bytes;
};
