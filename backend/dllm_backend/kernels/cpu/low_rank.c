// Adds each row's own adapter to a layer's outputs. A row's result does not depend on its batch.
#include "common.h"

#define HEIGHT 4  // neighbouring rows of one adapter, which share each read of its factors
#define AHEAD 64  // how far each row of `up` is prefetched: there are too many for the hardware

typedef Lanes Unaligned __attribute__((aligned(4), may_alias));

// inner = down @ x. The rank is even, and the rows of x past `height` repeat the last.
static void shrink(const float *x, int height, i64 size, const float *down, i64 rank, float inner[][HEIGHT]) {
    const i64 whole = size - size % LANES;
    const float *rows[HEIGHT];
    EACH(row, HEIGHT) rows[row] = x + MIN(row, height - 1) * size;
    for (i64 k = 0; k < rank; k += 2, down += 2 * size) {
        Lanes sums[2][HEIGHT] = {0};
        for (i64 i = 0; i < whole; i += LANES) EACH(j, 2) {
            const Lanes factor = *(const Unaligned *)(down + j * size + i);
            __builtin_prefetch(down + (2 + j) * size + i);
            EACH(row, HEIGHT) sums[j][row] += factor * *(const Unaligned *)(rows[row] + i);
        }
        EACH(j, 2) EACH(row, HEIGHT) {
            float sum = 0;
            EACH(lane, LANES) sum += sums[j][row][lane];
            for (i64 i = whole; i < size; i++) sum += down[j * size + i] * rows[row][i];
            inner[k + j][row] = sum;
        }
    }
}

// out += inner @ up, in `width` columns. The rows of both lie `stride` apart.
static void expand(float inner[][HEIGHT], i64 rank, const float *up, float *out, int height, i64 width, i64 stride) {
    i64 column = 0;
    for (; column + 2 * LANES <= width; column += 2 * LANES) {
        Lanes sums[HEIGHT][2] = {0};
        EACH(k, rank) {
            const Unaligned *factors = (const Unaligned *)(up + k * stride + column);
            __builtin_prefetch(up + k * stride + column + AHEAD, 0, 2);
            EACH(row, HEIGHT) EACH(v, 2) sums[row][v] += inner[k][row] * factors[v];
        }
        EACH(row, HEIGHT) EACH(v, 2)
            if (row < height) ((Unaligned *)(out + row * stride + column))[v] += sums[row][v];
    }
    for (; column < width; column++) EACH(row, height) {
        float sum = 0;
        EACH(k, rank) sum += inner[k][row] * up[k * stride + column];
        out[row * stride + column] += sum;
    }
}

// The tensors are those of `Factors` in low_rank.py. chosen: [rows], each a slot or negative.
void add_low_rank(const float *x, float *out, const i64 *chosen, const float *down, const float *up,
                  const i64 *bounds, const i64 *ranks, i64 rows, i64 parts, i64 slots, i64 max_rank, i64 inputs) {
    int32_t tops[rows + 1];
    i64 tiles = 0;
    EACH(row, rows)
        if (!row || chosen[row] != chosen[row - 1] || row == tops[tiles - 1] + HEIGHT) tops[tiles++] = row;
    tops[tiles] = rows;
    const i64 outputs = bounds[parts];
#pragma omp parallel for schedule(dynamic) if (rows * max_rank * inputs > WORTH_THREADS)
    EACH(job, tiles * parts) {
        const i64 part = job / tiles, top = tops[job % tiles], height = tops[job % tiles + 1] - top;
        const i64 slot = chosen[top], first = bounds[part];
        const i64 rank = slot < 0 ? 0 : roundup(ranks[part * slots + slot], 2);
        if (!rank) continue;
        float inner[rank][HEIGHT];
        shrink(x + top * inputs, height, inputs, down + (part * slots + slot) * max_rank * inputs, rank, inner);
        expand(inner, rank, up + slot * max_rank * outputs + first, out + top * outputs + first, height,
               bounds[part + 1] - first, outputs);
    }
}
