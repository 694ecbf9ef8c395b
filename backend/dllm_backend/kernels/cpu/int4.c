// 4-bit weights times inputs that are rounded to 8 bits, both in groups of 32. A group is then
// one integer dot product, which is scaled once.
#include "matrix.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define GROUP 32
#define WORDS (GROUP / 8)

typedef struct {
    int8_t values[WORDS][2][4];  // of each 8, the even ones and then the odd, as nibbles unpack
    float step;
    int32_t offset;  // what the weights' zero point of 8 adds to the group's sum
} Rounded;

const i64 dllm_rounded_group_bytes = sizeof(Rounded);

// `add_quads` adds the products of four inputs with each lane's four bytes. Without VNNI the sums
// are pairs of 16 bits until `total`: 16 products of at most 15 * 127 fit.
#if defined __AVX512BW__ && defined __AVX512VNNI__
static inline Integers add_quads(Integers sums, int32_t x, Words weights) {
    return (Integers)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(x));
}
static inline Integers total(Integers sums) { return sums; }
#elif defined __AVX512BW__
static inline Integers add_quads(Integers sums, int32_t x, Words weights) {
    __m512i products = _mm512_maddubs_epi16((__m512i)weights, _mm512_set1_epi32(x));
    return (Integers)_mm512_add_epi16((__m512i)sums, products);
}
static inline Integers total(Integers sums) {
    return (Integers)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}
#elif defined __AVX2__
static inline Integers add_quads(Integers sums, int32_t x, Words weights) {
    __m256i products = _mm256_maddubs_epi16((__m256i)weights, _mm256_set1_epi32(x));
    sums = (Integers)_mm256_add_epi16((__m256i)sums, products);
    asm("" : "+x"(sums));  // or gcc would reorder the sums, and run out of registers
    return sums;
}
static inline Integers total(Integers sums) {
    return (Integers)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}
#else
static inline Integers add_quads(Integers sums, int32_t x, Words weights) {
    EACH(byte, 4) sums += (int8_t)(x >> 8 * byte) * (Integers)(weights >> 8 * byte & 15);
    return sums;
}
static inline Integers total(Integers sums) { return sums; }
#endif

static inline void round_group(const float *x, i64 count, Rounded *rounded) {
    float values[GROUP] = {0}, peak = 1e-30f, not_finite = 0;
    if (count >= GROUP) memcpy(values, x, sizeof values);
    else memcpy(values, x, count * sizeof *x);
#pragma omp simd reduction(max : peak) reduction(+ : not_finite)
    EACH(i, GROUP) {
        peak = fabsf(values[i]) > peak ? fabsf(values[i]) : peak;
        not_finite += values[i] - values[i];
    }
    *rounded = (Rounded){.step = peak / 127 + not_finite};
    if (not_finite != 0) return;
    int32_t integers[GROUP], sum = 0;
    EACH(i, GROUP) sum += integers[i] = rintf(values[i] * (127 / peak));
    EACH(i, GROUP) rounded->values[i / 8][i % 2][i % 8 / 2] = integers[i];
    rounded->offset = 8 * sum;
}

// rounded: [groups, rows]. `rows` is a constant wherever this is inlined. `pace` bytes of each
// stretch are fetched per group.
static inline __attribute__((always_inline)) void
multiply_tile(int rows, const Rounded *rounded, const Words *codes, const uint16_t *scales, i64 groups,
              const char *ahead, i64 pace, Lanes out[INT8_TILE][VECTORS]) {
    const i64 stretch = groups * 4 * WORDS * PANEL / STRETCHES;
    Lanes totals[INT8_TILE][VECTORS] = {0};
    for (i64 g = 0; g < groups; g++, rounded += rows, codes += WORDS * VECTORS, ahead += pace) {
        EACH(line, PANEL / 4 / STRETCHES) EACH(s, STRETCHES)
            __builtin_prefetch(ahead + s * stretch + line * pace * 4 * STRETCHES / PANEL, 0, 2);
        __builtin_prefetch(scales + (groups + g) * PANEL, 0, 2);
        Integers sums[INT8_TILE][VECTORS] = {0};
#pragma GCC unroll 8
        EACH(half, 2 * WORDS) {
            Words weights[VECTORS];
            EACH(v, VECTORS) weights[v] = codes[half / 2 * VECTORS + v] >> half % 2 * 4 & 0x0f0f0f0f;
            EACH(r, rows) {
                int32_t x;
                memcpy(&x, rounded[r].values[half / 2][half % 2], sizeof x);
                EACH(v, VECTORS) sums[r][v] = add_quads(sums[r][v], x, weights[v]);
            }
        }
        EACH(v, VECTORS) {
            const Lanes scale = load_bfloat16(scales + g * PANEL + v * LANES);
            EACH(r, rows)
                totals[r][v] += __builtin_convertvector(total(sums[r][v]) - rounded[r].offset, Lanes)
                                * (scale * rounded[r].step);
        }
    }
    EACH(r, rows) EACH(v, VECTORS) out[r][v] = totals[r][v];
}

// Not inlined, so that its loops have the registers to themselves.
static __attribute__((noinline)) void
multiply_any_tile(int rows, const Rounded *rounded, const Words *codes, const uint16_t *scales, i64 groups,
                  const char *ahead, i64 pace, Lanes out[INT8_TILE][VECTORS]) {
#pragma GCC unroll 4
    for (int n = 1; n <= INT8_TILE; n++)
        if (n == rows) multiply_tile(n, rounded, codes, scales, groups, ahead, pace, out);
}

// values: [panels, words, PANEL]; scales: bfloat16 [panels, groups, PANEL];
// scratch: [tiles, groups, the tile's rows] of Rounded.
void int4_matmul(const Matrix *matrix, const float *x, void *scratch, float *out, i64 rows, i64 adds) {
    const i64 size = matrix->inputs, outputs = matrix->outputs, groups = howmany(size, GROUP);
    const uint32_t *codes = matrix->values;
    const uint16_t *scales = matrix->scales;
    Rounded *rounded = scratch;
    for (; rows > 0; rows -= CACHED_ROWS, x += CACHED_ROWS * size, out += CACHED_ROWS * outputs) {
        const int count = MIN(rows, CACHED_ROWS), tiles = howmany(count, INT8_TILE);
        // The next panel is fetched at a pace that spreads it over this one's tiles.
        const i64 pace = howmany(4 * WORDS * PANEL / STRETCHES, tiles);
#pragma omp parallel if (size * outputs > WORTH_THREADS)
        {
#pragma omp for collapse(2)
            EACH(tile, tiles) EACH(g, groups) {
                const int top = tile * INT8_TILE, height = MIN(INT8_TILE, count - top);
                EACH(r, height)
                    round_group(x + (top + r) * size + g * GROUP, size - g * GROUP,
                                rounded + top * groups + g * height + r);
            }
#pragma omp for nowait schedule(guided)
            for (i64 first = 0; first < outputs; first += PANEL) {
                const uint32_t *panel = codes + first * groups * WORDS, *next = panel + groups * WORDS * PANEL;
                EACH(tile, tiles) {
                    const int top = tile * INT8_TILE, height = MIN(INT8_TILE, count - top);
                    Lanes totals[INT8_TILE][VECTORS];
                    multiply_any_tile(height, rounded + top * groups, (const Words *)panel, scales + first * groups,
                                      groups, (const char *)next + tile * pace * groups, pace, totals);
                    EACH(r, height)
                        store_scaled(out + (top + r) * outputs, totals[r], matrix->row_scales, first, outputs);
                }
            }
        }
    }
}
