// The work of loading: rounding a matrix to integers, and interleaving its rows.
#include "int8.h"

#define GROUP 32

typedef uint16_t Halves __attribute__((vector_size(16), aligned(1), may_alias));

// Interleaves the first halves of two vectors, or the second, by elements of 2 or 4 bytes.
static inline Halves zip(Halves a, Halves b, int bytes, int half) {
    const Halves from = bytes == 2 ? (Halves){0, 8, 1, 9, 2, 10, 3, 11} : (Halves){0, 1, 8, 9, 2, 3, 10, 11};
    return __builtin_shuffle(a, b, from + (uint16_t)(4 * half));
}

// Squares of 16 bytes a side are transposed in registers. `bytes` is a constant where this is inlined.
static inline __attribute__((always_inline)) void
interleave_panel(const char *rows, char *panel, const i64 *order, i64 columns, int bytes) {
    const int side = 16 / bytes;
    const i64 whole = bytes == 1 ? 0 : columns - columns % side;
    for (i64 column = 0; column < whole; column += side)
        for (int slot = 0; slot < PANEL; slot += side) {
            Halves square[16], next[16];
            EACH(i, side) square[i] = *(const Halves *)(rows + (order[slot + i] * columns + column) * bytes);
#pragma GCC unroll 3
            for (int round = 1; round < side; round *= 2) {
#pragma GCC unroll 8
                EACH(i, side) next[i] = zip(square[i / 2], square[i / 2 + side / 2], bytes, i % 2);
                EACH(i, side) square[i] = next[i];
            }
            EACH(i, side) *(Halves *)(panel + ((column + i) * PANEL + slot) * bytes) = square[i];
        }
    for (i64 column = whole; column < columns; column++) EACH(slot, PANEL)
        memcpy(panel + (column * PANEL + slot) * bytes, rows + (order[slot] * columns + column) * bytes, bytes);
}

// [panels, PANEL, columns] -> [panels, columns, PANEL], where a panel's rows come in `order`.
void interleave(const char *rows, char *panels, const i64 *order, i64 count, i64 columns, i64 bytes) {
#pragma omp parallel for if (count * columns > WORTH_THREADS / PANEL)
    for (i64 at = 0; at < count * PANEL * columns * bytes; at += PANEL * columns * bytes) {
        if (bytes == 1) interleave_panel(rows + at, panels + at, order, columns, 1);
        if (bytes == 2) interleave_panel(rows + at, panels + at, order, columns, 2);
        if (bytes == 4) interleave_panel(rows + at, panels + at, order, columns, 4);
    }
}

// A new page can take longer to get than to fill. Threads that shared one would wait for each other.
void fault_in(volatile char *zeros, i64 size) {
#pragma omp parallel for
    for (i64 at = 0; at < size; at += 4096) zeros[at] = 0;
}

// The two roundings take the steps of quantized.py's, and give its very codes for bfloat16 weights.

// weight: [rows, size], of `bytes` each; codes: [rows, size]; steps: [rows].
void round_to_int8(const char *weight, uint8_t *codes, float *steps, i64 rows, i64 size, i64 bytes) {
#pragma omp parallel for if (rows * size > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        float room[bytes == 4 ? 1 : size], peak = MIN_PEAK, not_finite = 0;
        const float *x = as_float32(weight + row * size * bytes, size, bytes, room);
#pragma omp simd reduction(max : peak) reduction(+ : not_finite)
        for (i64 i = 0; i < size; i++) {
            peak = fabsf(x[i]) > peak ? fabsf(x[i]) : peak;
            not_finite += x[i] - x[i];
        }
        const float step = steps[row] = peak / 127 + not_finite;
#pragma omp simd
        for (i64 i = 0; i < size; i++) codes[row * size + i] = (int32_t)rintf(x[i] / step) + 128;
    }
}

static inline Lanes to_code(Lanes x, Lanes scale) {
    const Lanes none = {0}, rounder = none + 12582912.0f;  // 1.5 * 2^23, whose last digit is worth 1
    const Lanes whole = x / scale + rounder - rounder, raised = pick(whole > -8, whole, none - 8);
    return pick(raised < 7, raised, none + 7);
}

// Each lane is a group, so that no sum crosses lanes. Returns the scales, as bfloat16 holds them.
static inline Lanes fit_groups(const Lanes x[GROUP]) {
    const float reaches[] = {8, 7.5f, 7, 8.5f};
    const Lanes none = {0};
    Lanes least = x[0], most = x[0];
    EACH(i, GROUP) least = pick(x[i] < least, x[i], least), most = pick(x[i] > most, x[i], most);
    Lanes peak = pick(-least > most, least, most);
    peak = pick((peak > MIN_PEAK) | (peak < -MIN_PEAK), peak, none + MIN_PEAK);
    Lanes best = peak, best_error = none + INFINITY;
    EACH(r, 4) {
        const Lanes scale = peak / -reaches[r];
        Lanes product = none, square = none;
        EACH(i, GROUP) {
            const Lanes code = to_code(x[i], scale);
            product += code * x[i], square += code * code;
        }
        square = pick(square < 1, none + 1, square);
        const Lanes error = -product * product / square;
        best = pick(error < best_error, product / square, best);
        best_error = pick(error < best_error, error, best_error);
    }
    const Words bits = (Words)pick(best != 0, best, none + MIN_PEAK);
    return (Lanes)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// weight: [groups, GROUP], of `bytes` each; codes: [groups, GROUP / 8]; scales: bfloat16 [groups].
void round_to_int4(const char *weight, uint32_t *codes, uint16_t *scales, i64 groups, i64 bytes) {
#pragma omp parallel for if (groups * GROUP > WORTH_THREADS)
    for (i64 first = 0; first < groups; first += LANES) {
        const int count = MIN(LANES, groups - first);
        float room[LANES * GROUP];
        const float *values = as_float32(weight + first * GROUP * bytes, count * GROUP, bytes, room);
        union { Lanes whole[GROUP]; float each[GROUP][LANES]; } x;
        if (count == LANES) EACH(i, GROUP) EACH(lane, LANES) x.each[i][lane] = values[lane * GROUP + i];
        else EACH(i, GROUP) EACH(lane, LANES) x.each[i][lane] = lane < count ? values[lane * GROUP + i] : 0;
        const Lanes scale = fit_groups(x.whole);
        Words words[GROUP / 8] = {0};
        EACH(i, GROUP)
            words[i / 8] |= (Words)__builtin_convertvector(to_code(x.whole[i], scale) + 8, Integers) << i % 8 * 4;
        EACH(lane, count) {
            scales[first + lane] = ((Words)scale)[lane] >> 16;
            EACH(word, GROUP / 8) codes[(first + lane) * (GROUP / 8) + word] = words[word][lane];
        }
    }
}
