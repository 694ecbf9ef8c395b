// float32 inputs times quantized weights. A slice of a panel is dequantized once for all rows,
// into the L1 cache. Each output is summed in one order, so a row's result is batch-invariant.
#include "matrix.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define TILE 6                // max rows whose sums stay in registers
#define DEPTH (4096 / PANEL)  // inputs in a slice
#define INLINE static inline __attribute__((always_inline))

typedef struct {
    const Words *codes;    // [words, VECTORS]
    const char *scales;    // [groups, PANEL]: FP8, bfloat16 or float32
    const uint8_t *zeros;  // [groups, PANEL], or NULL
    i64 group, scale_bytes;
} Panel;

// gcc turns the plain forms of these two into one instruction per lane.
#if LANES == 16
INLINE Lanes min_lanes(Lanes a, Lanes b) { return _mm512_min_ps(a, b); }
INLINE Words load_bytes(const void *bytes) { return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes)); }
#elif defined __AVX2__
INLINE Lanes min_lanes(Lanes a, Lanes b) { return _mm256_min_ps(a, b); }
INLINE Words load_bytes(const void *bytes) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes)); }
#else
typedef uint8_t Bytes __attribute__((vector_size(LANES), aligned(1)));
INLINE Lanes min_lanes(Lanes a, Lanes b) { return pick(a < b, a, b); }
INLINE Words load_bytes(const void *bytes) { return __builtin_convertvector(*(const Bytes *)bytes, Words); }
#endif

// Dequantizing is cheaper if it leaves this power of two for the scale to take out.
#define FLOAT_GAIN(bits, mantissa_bits) (float)(1 << (1 << (bits - mantissa_bits - 2)))

// The float that starts at bit `at` of each lane, times its FLOAT_GAIN.
INLINE Lanes dequantize_float(Words words, int at, int bits, int mantissa_bits) {
#if LANES == 16
    const Lanes fp4 = {0, 2, 4, 6, 8, 12, 16, 24, -0.0, -2, -4, -6, -8, -12, -16, -24};
    if (bits == 4) return __builtin_shuffle(fp4, words >> at);
#endif
    const Words top = words << (32 - bits - at), mask = (Words){0} + (1 << (bits - 1)) - 1;
    const Words fields = top >> (9 + mantissa_bits - bits) & mask << (23 - mantissa_bits);
    // A subnormal has no leading 1, and the exponent of the smallest normal number.
    const Lanes normal = (Lanes)(fields | 0x40000000), subnormal = 2 * normal - 4;
    return (Lanes)((Words)min_lanes(subnormal, normal) | (top & 0x80000000));
}

INLINE Lanes load_scales(Panel panel, i64 at) {
    if (panel.scale_bytes == 2) return load_bfloat16(panel.scales + 2 * at);
    if (panel.scale_bytes == 1)
        return dequantize_float(load_bytes(panel.scales + at), 0, 8, 3) / FLOAT_GAIN(8, 3);
    Lanes scales;
    memcpy(&scales, panel.scales + 4 * at, sizeof scales);
    return scales;
}

INLINE void dequantize_slice(int bits, int mantissa_bits, Panel panel, i64 start, i64 end,
                             Lanes slice[DEPTH][VECTORS]) {
    const int in_word = 32 / bits;
    for (i64 i = start, group = start / panel.group; i < end; group++) {
        const i64 group_end = MIN(end, (group + 1) * panel.group);
        Lanes scales[VECTORS];
        Integers zeros[VECTORS];
        EACH(v, VECTORS) {
            const i64 at = group * PANEL + v * LANES;
            scales[v] = load_scales(panel, at) / (mantissa_bits ? FLOAT_GAIN(bits, mantissa_bits) : 1);
            zeros[v] = panel.zeros ? (Integers)load_bytes(panel.zeros + at) : (Integers){0} + (1 << (bits - 1));
        }
        for (; i < group_end; i += in_word) EACH(v, VECTORS) {
            const Words *address = panel.codes + i / in_word * VECTORS + v, words = *address;
            __builtin_prefetch(address + 8192 / sizeof words, 0, 2);
#pragma GCC unroll 8
            EACH(j, in_word) slice[i - start + j][v] = scales[v] * (mantissa_bits
                ? dequantize_float(words, bits * j, bits, mantissa_bits)
                : __builtin_convertvector((Integers)(words >> bits * j & ((1 << bits) - 1)) - zeros[v], Lanes));
        }
    }
}

// `rows` is a constant wherever this is inlined.
INLINE void add_tile(int rows, const float *x, i64 size, Lanes slice[DEPTH][VECTORS], i64 depth,
                     Lanes totals[][VECTORS]) {
    Lanes sums[TILE][VECTORS];
    EACH(row, rows) EACH(v, VECTORS) sums[row][v] = totals[row][v];
    for (i64 i = 0; i < depth; i++)
        EACH(row, rows) EACH(v, VECTORS) sums[row][v] += x[row * size + i] * slice[i][v];
    EACH(row, rows) EACH(v, VECTORS) totals[row][v] = sums[row][v];
}

// values: [panels, words, PANEL]; scales and zeros: [panels, groups, PANEL].
void dequantizing_matmul(const Matrix *matrix, const float *x, void *scratch, float *out, i64 rows, i64 adds) {
    const i64 size = matrix->inputs, outputs = matrix->outputs, words = matrix->words;
    const i64 bits = matrix->bits, mantissa_bits = matrix->mantissa_bits, scale_bytes = matrix->scale_bytes;
    const i64 group = matrix->group, groups = howmany(size, group);
    const uint32_t *codes = matrix->values;
    const char *scales = matrix->scales;
    const uint8_t *zeros = matrix->zeros;
    for (; rows > 0; rows -= CACHED_ROWS, x += CACHED_ROWS * size, out += CACHED_ROWS * outputs) {
        const int count = MIN(rows, CACHED_ROWS), tiles = howmany(count, TILE);
#pragma omp parallel for schedule(guided) if (size * outputs > WORTH_THREADS)
        for (i64 first = 0; first < outputs; first += PANEL) {
            const Panel panel = {(const Words *)(codes + first * words),
                                 scales + first * groups * scale_bytes,
                                 zeros ? zeros + first * groups : NULL, group, scale_bytes};
            Lanes totals[CACHED_ROWS][VECTORS], slice[DEPTH][VECTORS];
            memset(totals, 0, count * sizeof *totals);
            for (i64 start = 0; start < size; start += DEPTH) {
                const i64 end = MIN(size, start + DEPTH);
                if (bits == 4 && mantissa_bits) dequantize_slice(4, 1, panel, start, end, slice);
                else if (bits == 4) dequantize_slice(4, 0, panel, start, end, slice);
                else if (mantissa_bits) dequantize_slice(8, 3, panel, start, end, slice);
                else dequantize_slice(8, 0, panel, start, end, slice);
                EACH(tile, tiles) {
                    const int top = count * tile / tiles, height = count * (tile + 1) / tiles - top;
#pragma GCC unroll 6
                    for (int n = 1; n <= TILE; n++)
                        if (n == height)
                            add_tile(n, x + top * size + start, size, slice, end - start, totals + top);
                }
            }
            EACH(row, count) store_scaled(out + row * outputs, totals[row], matrix->row_scales, first, outputs);
        }
    }
}
