// Matmuls that round neither their inputs nor their weights, and are summed in float32.
// Each output is summed in one order, so a row's result does not depend on its batch.
#include "matrix.h"
#ifdef __F16C__
#include <immintrin.h>
#endif

#define TILE 6  // max rows whose sums stay in registers

// A bfloat16 is the upper half of a float32. This many halves make an element of the weights.
static inline int halves_of(int kind) { return kind == BFLOAT16 || kind == FLOAT16 ? 1 : 2; }

static inline Lanes half_of(Words words, int which) {
    return (Lanes)(which ? words & 0xffff0000 : words << 16);
}

static inline Lanes load_float16(const uint16_t *values) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)values));
#elif defined __F16C__
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)values));
#else  // the fields move to float32's places, whose exponent's bias is 112 more
    const Words bits = (Words)((Integers)load_bfloat16(values) >> 3) & 0x8fffe000;
    const Integers is_finite = (bits & 0x0f800000) != 0x0f800000;
    return pick(is_finite, (Lanes)bits * 0x1p112f, (Lanes)(bits | 0x7f800000));
#endif
}

static inline Lanes add_pairs(Lanes sums, const float *x, Words weights) {
    uint32_t pair;
    memcpy(&pair, x, sizeof pair);
    const Words inputs = (Words){} + pair;
#ifdef __AVX512BF16__  // twice the products of an FMA. It reads a value below 1e-38 as 0.
    return _mm512_dpbf16_ps(sums, (__m512bh)inputs, (__m512bh)weights);
#else
    EACH(which, 2) sums += half_of(inputs, which) * half_of(weights, which);
    return sums;
#endif
}

// Adds to `totals`, which the first slab sets. x: [size, rows]. `rows` and `kind` are constants
// wherever this is inlined. `pace` bytes from `ahead` are fetched for each half, on average.
static inline __attribute__((always_inline)) void
multiply_tile(int rows, int kind, const float *x, const Words *slab, i64 size, const char *ahead,
              i64 pace, int is_first, Lanes totals[][VECTORS]) {
    const int halves = halves_of(kind);
    Lanes sums[TILE][VECTORS];
    EACH(row, rows) EACH(v, VECTORS) sums[row][v] = is_first ? (Lanes){} : totals[row][v];
#pragma GCC unroll 4
    for (i64 i = 0; i < size; i++) {
        if (i % STRETCHES == 0)
            EACH(half, halves) ahead = fetch_stretches(ahead, pace, 2 * halves * PANEL * size);
        Lanes weights[VECTORS];
        EACH(v, VECTORS) {
            Words words = slab[i * (VECTORS * halves / 2) + v * halves / 2];
            weights[v] = kind == BFLOAT16 ? half_of(words, v % 2) : (Lanes)words;
            if (kind == FLOAT16) weights[v] = load_float16((const uint16_t *)slab + i * PANEL + v * LANES);
        }
#pragma GCC unroll 6
        EACH(row, rows) EACH(v, VECTORS) {
            if (kind == PAIRS) sums[row][v] = add_pairs(sums[row][v], x + i * rows + row, (Words)weights[v]);
            else sums[row][v] += x[i * rows + row] * weights[v];
        }
    }
    EACH(row, rows) EACH(v, VECTORS) totals[row][v] = sums[row][v];
}

// Not inlined, so that its loops have the registers to themselves.
static __attribute__((noinline)) void
multiply_any_tile(int rows, int kind, const float *x, const Words *slab, i64 size,
                  const char *ahead, i64 pace, int is_first, Lanes totals[][VECTORS]) {
#pragma GCC unroll 6
    for (int n = 1; n <= TILE; n++) {
        if (n != rows) continue;
        if (kind == BFLOAT16) multiply_tile(n, BFLOAT16, x, slab, size, ahead, pace, is_first, totals);
        if (kind == FLOAT32) multiply_tile(n, FLOAT32, x, slab, size, ahead, pace, is_first, totals);
        if (kind == FLOAT16) multiply_tile(n, FLOAT16, x, slab, size, ahead, pace, is_first, totals);
        if (kind == PAIRS) multiply_tile(n, PAIRS, x, slab, size, ahead, pace, is_first, totals);
    }
}

// Of a panel, only `width` outputs exist.
static inline void store_row(float *to, const Lanes totals[VECTORS], i64 width, int adds) {
    const float *from = (const float *)totals;
    if (adds) EACH(o, width) to[o] += from[o];
    else if (width == PANEL) memcpy(to, from, PANEL * sizeof *to);
    else memcpy(to, from, width * sizeof *to);
}

// x: `count` rows, in transposed tiles. out: rows that lie `outputs` apart.
static void multiply_panel(const float *x, const uint16_t *panel, int kind, int count, i64 size,
                           float *out, i64 outputs, i64 width, int adds) {
    const int halves = halves_of(kind);
    const int tiles = howmany(count, TILE), slabs = slabs_in(2 * halves * PANEL * size);
    // The next slab is fetched at a pace that spreads it over this one's tiles.
    const i64 pace = howmany(2 * PANEL, tiles);
    Lanes totals[CACHED_ROWS][VECTORS];
    EACH(number, slabs) {
        const i64 start = size * number / slabs, depth = size * (number + 1) / slabs - start;
        const uint16_t *slab = panel + halves * PANEL * start, *next = slab + halves * PANEL * depth;
        EACH(tile, tiles) {  // of equal height, because a tile with few rows stalls on its own sums
            const int top = count * tile / tiles, height = count * (tile + 1) / tiles - top;
            const char *ahead = (const char *)next + tile * pace * halves * depth / STRETCHES;
            multiply_any_tile(height, kind, x + top * size + start * height, (const Words *)slab,
                              depth, ahead, pace, number == 0, totals + top);
            if (number == slabs - 1)
                EACH(row, height) store_row(out + (top + row) * outputs, totals[top + row], width, adds);
        }
    }
}

// [rows, size] -> [size, rows]. Each height has its own loop, whose stores are then consecutive.
static void transpose_tile(const float *restrict x, int rows, i64 size, float *restrict to) {
#pragma GCC unroll 6
    for (int n = 1; n <= TILE; n++)
        if (n == rows)
            for (i64 i = 0; i < size; i++) EACH(row, n) to[i * n + row] = x[row * size + i];
}

// values: [panels, size, PANEL]. Two bfloat16s in a word are of neighbouring vectors.
// scratch: [up to CACHED_ROWS, size].
void exact_matmul(const Matrix *matrix, const float *x, void *scratch, float *out, i64 rows, i64 adds) {
    const i64 size = matrix->inputs, outputs = matrix->outputs;
    const int kind = matrix->kind, halves = halves_of(kind);
    const uint16_t *weights = matrix->values;
    for (; rows > 0; rows -= CACHED_ROWS, x += CACHED_ROWS * size, out += CACHED_ROWS * outputs) {
        const int count = MIN(rows, CACHED_ROWS), tiles = howmany(count, TILE);
        // Each tile's inputs are transposed into one stream: as rows they would share cache sets.
#pragma omp parallel for if (tiles > 2 && count * size > WORTH_THREADS)
        EACH(tile, tiles) {
            const i64 top = count * tile / tiles, height = count * (tile + 1) / tiles - top;
            transpose_tile(x + top * size, height, size, (float *)scratch + top * size);
        }
#pragma omp parallel for schedule(guided) if (size * outputs > WORTH_THREADS)
        for (i64 first = 0; first < outputs; first += PANEL)
            multiply_panel(scratch, weights + halves * first * size, kind, count, size, out + first,
                           outputs, MIN(PANEL, outputs - first), adds);
    }
}
