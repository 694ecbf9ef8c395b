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
    __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)weights));
#ifdef __AVX512VNNI__
    *sums = (Integers)_mm512_dpwssd_epi32((__m512i)*sums, _mm512_set1_epi32(pair), wide);
#else
    *sums += (Integers)_mm512_madd_epi16(_mm512_set1_epi32(pair), wide);
#endif
#elif defined __AVX2__
    __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)weights));
    *sums += (Integers)_mm256_madd_epi16(_mm256_set1_epi32(pair), wide);
#else
    EACH(lane, LANES) (*sums)[lane] += x[0] * weights[2 * lane] + x[1] * weights[2 * lane + 1];
#endif
}

// x: [rows, size]; weights: [panels, pairs, PANEL, 2]; weight_steps: [outputs];
// rounded: [rows up to a multiple of INT8_TILE, 2 * pairs], scratch; out: [rows, outputs].
void int8_matmul(const float *x, int16_t *rounded, const int8_t *weights,
                 const float *weight_steps, float *out, i64 rows, i64 size, i64 outputs,
                 float least_peak) {
    i64 width = roundup(size, 2);
    for (; rows > 0; rows -= CACHED_ROWS, x += CACHED_ROWS * size, out += CACHED_ROWS * outputs) {
        i64 count = MIN(rows, CACHED_ROWS), pace = howmany(2 * PANEL, howmany(count, INT8_TILE));
        float steps[CACHED_ROWS];
#pragma omp parallel if (size * outputs > WORTH_THREADS)
        {
#pragma omp for
            for (i64 row = 0; row < count; row++)
                steps[row] = round_row(x + row * size, rounded + row * width, size, least_peak);
#pragma omp for nowait schedule(guided)  // even shares would wait for a core that was interrupted
            for (i64 first = 0; first < outputs; first += PANEL) {
                // The next panel is fetched at a pace that spreads it over this one's tiles.
                const int8_t *panel = weights + first * width;
                const char *ahead = (const char *)panel + PANEL * width;
                for (i64 row = 0; row < count; row += INT8_TILE) {
                    Integers sums[INT8_TILE][VECTORS] = {0};
#pragma GCC unroll 2
                    for (i64 i = 0; i < width; i += 2) {
                        if (i % (2 * STRETCHES) == 0) ahead = fetch_stretches(ahead, pace, PANEL * width);
                        EACH(r, INT8_TILE) EACH(v, VECTORS)
                            add_pairs(&sums[r][v], rounded + (row + r) * width + i,
                                      panel + i * PANEL + 2 * LANES * v);
                    }
                    int32_t totals[INT8_TILE][PANEL];
                    memcpy(totals, sums, sizeof totals);
                    for (i64 r = 0; r < MIN(INT8_TILE, count - row); r++)
#pragma omp simd
                        for (i64 o = 0; o < MIN(PANEL, outputs - first); o++)
                            out[(row + r) * outputs + first + o] =
                                totals[r][o] * weight_steps[first + o] * steps[row + r];
                }
            }
        }
    }
}
