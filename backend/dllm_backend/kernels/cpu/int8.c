// 8-bit weights times 16-bit inputs, which keep a row's small values beside its outliers.
#include "int8.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

// Adds x[0] * weights[lane][0] + x[1] * weights[lane][1] to each lane.
static inline void add_pairs(Integers *sums, const int16_t *x, const int8_t *weights) {
    int32_t pair;
    memcpy(&pair, x, sizeof pair);
#ifdef __AVX512BW__
    __m512i weights16 = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)weights));
#ifdef __AVX512VNNI__
    *sums = (Integers)_mm512_dpwssd_epi32((__m512i)*sums, _mm512_set1_epi32(pair), weights16);
#else
    *sums += (Integers)_mm512_madd_epi16(_mm512_set1_epi32(pair), weights16);
#endif
#elif defined __AVX2__
    __m256i weights16 = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)weights));
    *sums += (Integers)_mm256_madd_epi16(_mm256_set1_epi32(pair), weights16);
#else
    EACH(lane, LANES) (*sums)[lane] += x[0] * weights[2 * lane] + x[1] * weights[2 * lane + 1];
#endif
}

// Adds to `totals`. x: rows that lie `width` apart. `rows` is a constant wherever this is inlined.
// `pace` bytes from `ahead` are fetched per iteration, on average.
static inline __attribute__((always_inline)) void
multiply_tile(int rows, const int16_t *x, i64 width, const int8_t *slab, i64 pairs, const char *ahead,
              i64 pace, Integers totals[][VECTORS]) {
    Integers sums[INT8_TILE][VECTORS];
    EACH(r, rows) EACH(v, VECTORS) sums[r][v] = totals[r][v];
#pragma GCC unroll 2
    for (i64 i = 0; i < pairs; i++) {
        if (i % STRETCHES == 0) ahead = fetch_stretches(ahead, pace, 2 * PANEL * pairs);
        EACH(r, rows) EACH(v, VECTORS)
            add_pairs(&sums[r][v], x + r * width + 2 * i, slab + 2 * (i * PANEL + v * LANES));
    }
    EACH(r, rows) EACH(v, VECTORS) totals[r][v] = sums[r][v];
}

// Not inlined, so that its loops have the registers to themselves.
static __attribute__((noinline)) void
multiply_any_tile(int rows, const int16_t *x, i64 width, const int8_t *slab, i64 pairs, const char *ahead,
                  i64 pace, Integers totals[][VECTORS]) {
#pragma GCC unroll 4
    for (int n = 1; n <= INT8_TILE; n++)
        if (n == rows) multiply_tile(n, x, width, slab, pairs, ahead, pace, totals);
}

// x: [count, 2 * pairs]; totals: [count, PANEL].
static void multiply_panel(const int16_t *x, const int8_t *panel, int count, i64 pairs,
                           Integers totals[][VECTORS]) {
    const int tiles = howmany(count, INT8_TILE);
    // The next slab is fetched at a pace that spreads it over this one's tiles.
    const i64 slabs = slabs_in(2 * PANEL * pairs), pace = howmany(2 * PANEL, tiles);
    memset(totals, 0, count * sizeof *totals);
    EACH(number, slabs) {
        const i64 start = pairs * number / slabs, depth = pairs * (number + 1) / slabs - start;
        const int8_t *slab = panel + 2 * PANEL * start;
        EACH(tile, tiles) {
            const char *ahead = (const char *)slab + 2 * PANEL * depth + tile * pace * depth / STRETCHES;
            const int top = count * tile / tiles, height = count * (tile + 1) / tiles - top;
            multiply_any_tile(height, x + 2 * (top * pairs + start), 2 * pairs, slab, depth, ahead, pace,
                              totals + top);
        }
    }
}

// values: [panels, pairs, PANEL, 2]; scratch: [up to CACHED_ROWS, 2 * pairs].
void int8_matmul(const Matrix *matrix, const float *x, void *scratch, float *out, i64 rows, i64 adds) {
    const i64 size = matrix->inputs, outputs = matrix->outputs, width = roundup(size, 2);
    const int8_t *weights = matrix->values;
    const float *weight_steps = matrix->row_scales;
    int16_t *rounded = scratch;
    for (; rows > 0; rows -= CACHED_ROWS, x += CACHED_ROWS * size, out += CACHED_ROWS * outputs) {
        i64 count = MIN(rows, CACHED_ROWS);
        float steps[CACHED_ROWS];
#pragma omp parallel if (size * outputs > WORTH_THREADS)
        {
#pragma omp for
            for (i64 row = 0; row < count; row++)
                steps[row] = round_row(x + row * size, rounded + row * width, size);
#pragma omp for nowait schedule(guided)  // even shares would wait for a core that was interrupted
            for (i64 first = 0; first < outputs; first += PANEL) {
                Integers totals[CACHED_ROWS][VECTORS];
                multiply_panel(rounded, weights + first * width, count, width / 2, totals);
                EACH(row, count) {
                    int32_t sums[PANEL];
                    memcpy(sums, totals[row], sizeof sums);
#pragma omp simd
                    for (i64 o = 0; o < MIN(PANEL, outputs - first); o++)
                        out[row * outputs + first + o] = sums[o] * weight_steps[first + o] * steps[row];
                }
            }
        }
    }
}
