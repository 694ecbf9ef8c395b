// Attention straight from the paged pool, with a running softmax.
//
// Each vector lane is one query: a row and a head, of the heads that share a key head. Keys and
// values are broadcast from where they lie, so nothing is gathered and no sum crosses lanes.
#include <omp.h>

#include "common.h"

#define KEYS 8  // at a time: enough independent sums to keep the multipliers busy
#define CACHE_LINE 16
#define LEAST_PART 128  // keys that are worth a thread of their own
#define MOST_PARTS 64   // of all a pass's tiles together

// Mirrors _Plan in attention.py.
typedef struct {
    const i64 *first_rows;  // [segments + 1]
    const i64 *first_keys;  // [segments]: where each one's positions start in `slots`
    const i64 *slots, *write_slots, *visible_until, *window_end;
    i64 segments;
} Plan;

typedef struct {
    const float *q, *pool;
    float *out;
    i64 q_stride, heads, kv_heads, size, window;
    float scale;
} Layer;

// LANES queries of one segment and key head, from the query `first`.
typedef struct {
    i64 segment, kv_head, first;
} Tile;

// A softmax over some of the keys is `size + 2` vectors: these two, then the weighted values.
enum { BEST, TOTAL, SUMS };

static inline Lanes exp_lanes(Lanes x) {
    union { Lanes whole; float each[LANES]; } lanes = {x};
#pragma omp simd
    EACH(lane, LANES) lanes.each[lane] = exp_negative(lanes.each[lane]);
    return lanes.whole;
}

// Spare lanes repeat the last query.
static inline void locate(const Plan *plan, const Layer *layer, Tile tile, int lane, i64 *row, i64 *head) {
    const i64 group = layer->heads / layer->kv_heads;
    const i64 query = MIN(tile.first + lane, plan->first_rows[tile.segment + 1] * group - 1);
    *row = query / group, *head = tile.kv_head * group + query % group;
}

// Over one of `parts` equal runs of the keys that the tile sees.
static void attend_part(const Plan *plan, const Layer *layer, Tile tile, i64 part, i64 parts,
                        Lanes *restrict softmax) {
    const i64 size = layer->size, values = layer->kv_heads * size;  // a value's distance from its key
    const float *keys = layer->pool + tile.kv_head * size;
    const i64 *slots = plan->slots + plan->first_keys[tile.segment];
    Lanes q[size], *sums = softmax + SUMS, best = {0}, total = {0};
    Integers from = {0}, until = {0};
    int32_t seen_from = INT32_MAX, seen_until = 0;
    EACH(lane, LANES) {
        i64 row, head;
        locate(plan, layer, tile, lane, &row, &head);
        const float *own = layer->q + row * layer->q_stride + head * size;
        EACH(i, size) q[i][lane] = own[i];
        from[lane] = layer->window ? MAX(plan->window_end[row] - layer->window, 0) : 0;
        until[lane] = plan->visible_until[row];
        seen_from = MIN(from[lane], seen_from);
        seen_until = MAX(until[lane], seen_until);
    }
    const int32_t run = howmany(seen_until - seen_from, parts * KEYS) * KEYS;
    const int32_t start = seen_from + part * run, end = MIN(seen_until, start + run);
    memset(sums, 0, size * sizeof *sums);
    best -= 1e30f;  // not -inf: a lane may see none of the first keys

    for (int32_t key = start; key < end; key += KEYS) {
        const float *k[KEYS], *next[KEYS];
        Lanes scores[KEYS] = {0};
        EACH(j, KEYS) {  // spare keys repeat the last: an unwritten slot may hold NaN
            k[j] = keys + slots[MIN(key + j, end - 1)] * 2 * values;
            next[j] = keys + slots[MIN(key + KEYS + j, end - 1)] * 2 * values;
        }
        EACH(i, size) {
            // The weights have pushed the pool out of the caches. Each turn asks for one line of
            // the next keys and values: all at once, they would stall the core. Into L2, because
            // into L1 a long context takes a third longer.
            const i64 line = i / KEYS % 2 * values + i / CACHE_LINE * CACHE_LINE;
            __builtin_prefetch(next[i % KEYS] + line, 0, 2);
            EACH(j, KEYS) scores[j] += q[i] * k[j][i];
        }

        Lanes top = best;
        EACH(j, KEYS) {
            Integers is_seen = (from <= key + j) & (until > key + j);
            scores[j] = pick(is_seen, scores[j] * layer->scale, (Lanes){0} - INFINITY);
            top = pick(scores[j] > top, scores[j], top);
        }
        Lanes fade = exp_lanes(best - top);
        best = top;
        total *= fade;
        EACH(j, KEYS) total += scores[j] = exp_lanes(scores[j] - top);
        EACH(i, size) {
            Lanes sum = sums[i] * fade;
            EACH(j, KEYS) sum += scores[j] * k[j][values + i];
            sums[i] = sum;
        }
    }
    softmax[BEST] = best, softmax[TOTAL] = total;
}

// Joins the softmaxes of a tile's parts, which lie end to end, and writes its output.
static void finish_tile(const Plan *plan, const Layer *layer, Tile tile, i64 parts, Lanes *softmax) {
    const i64 size = layer->size;
    for (const Lanes *other = softmax + SUMS + size; --parts; other += SUMS + size) {
        const Lanes top = pick(other[BEST] > softmax[BEST], other[BEST], softmax[BEST]);
        const Lanes fade = exp_lanes(softmax[BEST] - top), other_fade = exp_lanes(other[BEST] - top);
        softmax[BEST] = top;
        for (i64 i = TOTAL; i < SUMS + size; i++) softmax[i] = softmax[i] * fade + other[i] * other_fade;
    }
    EACH(i, size) softmax[SUMS + i] /= softmax[TOTAL];
    EACH(lane, LANES) {
        i64 row, head;
        locate(plan, layer, tile, lane, &row, &head);
        EACH(i, size) layer->out[(row * layer->heads + head) * size + i] = softmax[SUMS + i][lane];
    }
}

// A lone request has so few tiles that they may divide badly among the threads. Its keys are
// then split, into as many parts as make it come out even.
static i64 count_parts(const Plan *plan, i64 tiles) {
    const i64 threads = omp_get_max_threads(), most = plan->visible_until[0] / LEAST_PART;
    i64 parts = 1;
    if (plan->segments == 1)
        while (tiles * parts % threads && parts < most && tiles * (parts + 1) <= MOST_PARTS) parts++;
    return parts;
}

// q: [rows, heads, size]; kv: [rows, 2 * kv_heads, size]; pool: [slots, 2 * kv_heads, size].
void attend(const Plan *plan, const float *q, i64 q_stride, const float *kv, i64 kv_stride,
            float *pool, float *out, i64 heads, i64 kv_heads, i64 size, i64 window, float scale) {
    const Layer layer = {q, pool, out, q_stride, heads, kv_heads, size, window, scale};
    const i64 *first_rows = plan->first_rows, width = 2 * kv_heads * size, group = heads / kv_heads;
    const i64 tiles = kv_heads * howmany(first_rows[1] * group, LANES), parts = count_parts(plan, tiles);
    Lanes shared[parts > 1 ? tiles * parts : 1][SUMS + size];
#pragma omp parallel
    {
#pragma omp for
        for (i64 row = 0; row < first_rows[plan->segments]; row++)
            memcpy(pool + plan->write_slots[row] * width, kv + row * kv_stride, width * sizeof *kv);
        if (parts > 1) {
#pragma omp for collapse(2) schedule(dynamic)
            EACH(n, tiles) EACH(part, parts) {
                const Tile tile = {0, n % kv_heads, n / kv_heads * LANES};
                attend_part(plan, &layer, tile, part, parts, shared[n * parts + part]);
            }
#pragma omp for nowait
            EACH(n, tiles) {
                const Tile tile = {0, n % kv_heads, n / kv_heads * LANES};
                finish_tile(plan, &layer, tile, parts, shared[n * parts]);
            }
        } else EACH(segment, plan->segments) {
            const i64 start = first_rows[segment] * group, end = first_rows[segment + 1] * group;
#pragma omp for collapse(2) schedule(dynamic) nowait
            for (i64 kv_head = 0; kv_head < kv_heads; kv_head++)
                for (i64 first = start; first < end; first += LANES) {
                    Lanes softmax[SUMS + size];
                    attend_part(plan, &layer, (Tile){segment, kv_head, first}, 0, 1, softmax);
                    finish_tile(plan, &layer, (Tile){segment, kv_head, first}, 1, softmax);
                }
        }
    }
}
