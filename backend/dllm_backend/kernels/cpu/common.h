#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h>  // MIN and MAX

#ifdef __AVX512BW__
#define LANES 16
#define VECTORS 4  // across a panel: there are twice the registers too
#else
#define LANES 8
#define VECTORS 2
#endif
#define PANEL (VECTORS * LANES)  // a matmul's outputs whose weights lie together
#define CACHED_ROWS 192          // a matmul's rows that share one read of the weights
#define INT8_TILE 4              // rows whose sums stay in registers
// Weights are prefetched as this many parallel streams (stretches). A recent Xeon's core reads
// memory a quarter to a half faster from several pages at once than from one.
#if defined __AMX_TILE__ || defined __icelake_server__
#define STRETCHES 8
#else
#define STRETCHES 1
#endif
// The prefetch's target cache: 3 is L1, which is about 4% faster on a Zen 5, and 2 is L2.
#if defined __SSE4A__ && defined __AVX512BW__
#define LOCALITY 3
#else
#define LOCALITY 2
#endif
#define EACH(index, count) for (int index = 0; index < count; index++)

typedef int64_t i64;
typedef float Lanes __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

// Below this many elements, waking a second thread costs more than it saves.
#define WORTH_THREADS 16384

// A panel is multiplied one slab (a run of its inputs) at a time, while the next slab is
// prefetched. Two whole panels of a large matrix would not fit a core's cache.
static inline i64 slabs_in(i64 panel_bytes) { return MAX(1, panel_bytes / (64 << 10)); }

// Fetches `pace` bytes, at most 2 * PANEL, of each stretch of a slab. Returns where to go on.
static inline const char *fetch_stretches(const char *ahead, i64 pace, i64 slab_bytes) {
    EACH(s, STRETCHES) EACH(half, VECTORS / 2)
        __builtin_prefetch(ahead + s * (slab_bytes / STRETCHES) + half * pace / 2, 0, LOCALITY);
    return ahead + pace;
}

static inline Lanes pick(Integers condition, Lanes chosen, Lanes otherwise) {
    return (Lanes)((condition & (Integers)chosen) | (~condition & (Integers)otherwise));
}

static inline Lanes load_bfloat16(const void *values) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    Halves halves;
    memcpy(&halves, values, sizeof halves);
    return (Lanes)(__builtin_convertvector(halves, Words) << 16);
}

// Activations are float32 or bfloat16, of `bytes` each. Either way the arithmetic is float32.
static inline float load_one(const void *values, i64 index, i64 bytes) {
    if (bytes == 4) return ((const float *)values)[index];
    union { uint32_t bits; float value; } word = {(uint32_t)((const uint16_t *)values)[index] << 16};
    return word.value;
}

static inline void store_one(void *values, i64 index, i64 bytes, float value) {
    union { float value; uint32_t bits; } word = {value};
    const uint32_t nearest_even = word.bits + 0x7fff + (word.bits >> 16 & 1), nan = 0x7fc00000;
    if (bytes == 4) ((float *)values)[index] = value;
    else ((uint16_t *)values)[index] = (value == value ? nearest_even : nan) >> 16;
}

// The values as float32: where they lie if they are that already, and otherwise in `scratch`.
static inline const float *as_float32(const void *values, i64 count, i64 bytes, float *scratch) {
    if (bytes == 4) return values;
    for (i64 i = 0; i < count; i++) scratch[i] = load_one(values, i, 2);
    return scratch;
}

// Writes the panel that starts at output `first` into a row, each output times its scale.
static inline void store_scaled(float *row, const Lanes totals[VECTORS], const float *scales,
                                i64 first, i64 outputs) {
    float values[PANEL];
    memcpy(values, totals, sizeof values);
#pragma omp simd
    for (i64 o = first; o < MIN(first + PANEL, outputs); o++) row[o] = values[o - first] * scales[o];
}

// e^x for x <= 0, to 3e-7 of its value. Unlike libm's, it vectorizes. NaN stays NaN.
static inline float exp_negative(float x) {
    const float rounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
    union { float value; uint32_t bits; } power = {x * 1.44269504f + rounder};
    float n = power.value - rounder;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two exact parts
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    power.bits = (power.bits + 127) << 23;
    return x < -87 ? 0 : series * power.value;
}
