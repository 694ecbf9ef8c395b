// Attention straight from the paged pool, with a running softmax.
//
// Each vector lane is one query: a row and a head, of the heads that share a key head. Keys and
// values are broadcast from where they lie, so nothing is gathered and no sum crosses lanes.
#include <omp.h>

#include "common.h"

// A tile has two vectors of queries if there are that many, so that each broadcast serves both.
#define TILE (2 * LANES)
// Keys at a time: enough independent sums to keep the multipliers busy, and within the registers.
#define MAX_KEYS 8
#define KEYS(vectors) (vectors == 1 || LANES == 16 ? MAX_KEYS : 5)
#define CACHE_LINE 16
#define MIN_PART 128  // keys that are worth a thread of their own
#define MAX_STACK (1 << 20)  // bytes for the softmaxes of all parts

// Mirrors _Plan in attention.py.
typedef struct {
    const i64 *first_rows;  // [segments + 1]
    const i64 *first_keys;  // [segments]: where each one's positions start in `slots`
    const i64 *slots, *write_slots, *visible_until, *window_end;
    i64 segments;
} Plan;

typedef struct {
    const char *q, *pool;
    char *out;
    i64 q_stride, heads, kv_heads, size, window, bytes;  // `bytes` per element of q, pool and out
    float scale;
} Layer;

// Up to TILE queries of one segment and key head, from the query `first`.
typedef struct {
    i64 segment, kv_head, first;
} Tile;

// A softmax over some of a tile's keys is `size + 2` pairs: these two, then the weighted values.
typedef Lanes Pair[2];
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

static inline int count_vectors(const Plan *plan, const Layer *layer, Tile tile) {
    return 1 + (tile.first + LANES < plan->first_rows[tile.segment + 1] * layer->heads / layer->kv_heads);
}

// Over one of `parts` equal runs of the keys that the tile sees. `vectors` is a constant.
static inline __attribute__((always_inline)) void
attend_vectors(int vectors, const Plan *plan, const Layer *layer, Tile tile, i64 part, i64 parts,
               Pair *restrict softmax) {
    const i64 size = layer->size, bytes = layer->bytes;
    const i64 values = layer->kv_heads * size * bytes;  // a value's distance from its key
    const char *keys = layer->pool + tile.kv_head * size * bytes;
    const i64 *slots = plan->slots + plan->first_keys[tile.segment];
    const int step = KEYS(vectors);
    Lanes q[size][vectors];
    float scratch[MAX_KEYS][size];
    Pair *sums = softmax + SUMS, best, total = {0};
    Integers from[2] = {0}, until[2] = {0};
    int32_t seen_from = INT32_MAX, seen_until = 0;
    EACH(v, vectors) EACH(lane, LANES) {
        i64 row, head;
        locate(plan, layer, tile, v * LANES + lane, &row, &head);
        EACH(i, size) q[i][v][lane] = load_one(layer->q, row * layer->q_stride + head * size + i, bytes);
        from[v][lane] = layer->window ? MAX(plan->window_end[row] - layer->window, 0) : 0;
        until[v][lane] = plan->visible_until[row];
        seen_from = MIN(from[v][lane], seen_from);
        seen_until = MAX(until[v][lane], seen_until);
    }
    const int32_t run = howmany(seen_until - seen_from, parts * step) * step;
    const int32_t start = seen_from + part * run, end = MIN(seen_until, start + run);
    memset(sums, 0, size * sizeof *sums);
    EACH(v, vectors) best[v] = (Lanes){0} - 1e30f;  // not -inf: a lane may see none of the first keys

    for (int32_t key = start; key < end; key += step) {
        const char *stored[MAX_KEYS], *later[MAX_KEYS];
        const float *k[MAX_KEYS];  // the keys, and then their values
        Lanes scores[2][MAX_KEYS] = {0};
        Pair fade;
        EACH(j, step) {  // spare keys repeat the last: an unwritten slot may hold NaN
            stored[j] = keys + slots[MIN(key + j, end - 1)] * 2 * values;
            k[j] = as_float32(stored[j], size, bytes, scratch[j]);
            later[j] = keys + slots[MIN(key + 2 * step + j, end - 1)] * 2 * values;
        }
        // The weights have pushed the pool out of the caches, so later keys and values are
        // prefetched, one cache line at a time: all at once, they would stall the core. They go to
        // L2, because with L1 a long context takes a third longer.
        for (i64 line = 0; line < size; line += CACHE_LINE) {
            EACH(j, step) __builtin_prefetch(later[j] + line * bytes, 0, 2);
            for (i64 i = line; i < MIN(size, line + CACHE_LINE); i++)
                EACH(j, step) EACH(v, vectors) scores[v][j] += q[i][v] * k[j][i];
        }
        EACH(v, vectors) {
            Lanes top = best[v];
            EACH(j, step) {
                Integers is_seen = (from[v] <= key + j) & (until[v] > key + j);
                scores[v][j] = pick(is_seen, scores[v][j] * layer->scale, (Lanes){0} - INFINITY);
                top = pick(scores[v][j] > top, scores[v][j], top);
            }
            fade[v] = exp_lanes(best[v] - top);
            best[v] = top;
            total[v] *= fade[v];
            EACH(j, step) total[v] += scores[v][j] = exp_lanes(scores[v][j] - top);
        }
        EACH(j, step) k[j] = as_float32(stored[j] + values, size, bytes, scratch[j]);
        for (i64 line = 0; line < size; line += CACHE_LINE) {
            EACH(j, step) __builtin_prefetch(later[j] + values + line * bytes, 0, 2);
            for (i64 i = line; i < MIN(size, line + CACHE_LINE); i++) {
                Pair sum;
                EACH(v, vectors) sum[v] = sums[i][v] * fade[v];
                EACH(j, step) EACH(v, vectors) sum[v] += scores[v][j] * k[j][i];
                EACH(v, vectors) sums[i][v] = sum[v];
            }
        }
    }
    EACH(v, vectors) softmax[BEST][v] = best[v], softmax[TOTAL][v] = total[v];
}

static void attend_part(const Plan *plan, const Layer *layer, Tile tile, i64 part, i64 parts, Pair *softmax) {
    if (count_vectors(plan, layer, tile) == 2) attend_vectors(2, plan, layer, tile, part, parts, softmax);
    else attend_vectors(1, plan, layer, tile, part, parts, softmax);
}

// Joins the softmaxes of a tile's parts, which lie end to end, and writes its output.
static void finish_tile(const Plan *plan, const Layer *layer, Tile tile, i64 parts, Pair *own) {
    const i64 size = layer->size, length = SUMS + size;
    EACH(v, count_vectors(plan, layer, tile)) {
        for (Pair *other = own + length; other < own + parts * length; other += length) {
            const Lanes top = pick(other[BEST][v] > own[BEST][v], other[BEST][v], own[BEST][v]);
            const Lanes fade = exp_lanes(own[BEST][v] - top), others = exp_lanes(other[BEST][v] - top);
            own[BEST][v] = top;
            for (i64 i = TOTAL; i < length; i++) own[i][v] = own[i][v] * fade + other[i][v] * others;
        }
        EACH(i, size) own[SUMS + i][v] /= own[TOTAL][v];
        EACH(lane, LANES) {
            i64 row, head;
            locate(plan, layer, tile, v * LANES + lane, &row, &head);
            const i64 start = (row * layer->heads + head) * size;
            EACH(i, size) store_one(layer->out, start + i, layer->bytes, own[SUMS + i][v][lane]);
        }
    }
}

// A lone request has so few tiles that they may divide badly among the threads. Its keys are
// then split, into as many parts as make it come out even.
static i64 count_parts(const Plan *plan, i64 tiles, i64 size) {
    const i64 threads = omp_get_max_threads(), room = MAX_STACK / (tiles * (SUMS + size) * sizeof(Pair));
    const i64 max_parts = MIN(plan->visible_until[0] / MIN_PART, room);
    i64 parts = 1;
    if (plan->segments == 1)
        while (tiles * parts % threads && parts < max_parts) parts++;
    return parts;
}

// q: [rows, heads, size]; kv: [rows, 2 * kv_heads, size]; pool: [slots, 2 * kv_heads, size].
void attend(const Plan *plan, const char *q, i64 q_stride, const char *kv, i64 kv_stride, char *pool,
            char *out, i64 heads, i64 kv_heads, i64 size, i64 window, i64 bytes, float scale) {
    const Layer layer = {q, pool, out, q_stride, heads, kv_heads, size, window, bytes, scale};
    const i64 *first_rows = plan->first_rows, width = 2 * kv_heads * size * bytes, group = heads / kv_heads;
    const i64 tiles = kv_heads * howmany(first_rows[1] * group, TILE), parts = count_parts(plan, tiles, size);
    Pair shared[parts > 1 ? tiles * parts : 1][SUMS + size];
#pragma omp parallel
    {
#pragma omp for
        for (i64 row = 0; row < first_rows[plan->segments]; row++)
            memcpy(pool + plan->write_slots[row] * width, kv + row * kv_stride * bytes, width);
        if (parts > 1) {
#pragma omp for collapse(2) schedule(dynamic)
            EACH(n, tiles) EACH(part, parts) {
                const Tile tile = {0, n % kv_heads, n / kv_heads * TILE};
                attend_part(plan, &layer, tile, part, parts, shared[n * parts + part]);
            }
#pragma omp for nowait
            EACH(n, tiles) {
                const Tile tile = {0, n % kv_heads, n / kv_heads * TILE};
                finish_tile(plan, &layer, tile, parts, shared[n * parts]);
            }
        } else EACH(segment, plan->segments) {
            const i64 start = first_rows[segment] * group, end = first_rows[segment + 1] * group;
#pragma omp for collapse(2) schedule(dynamic) nowait
            for (i64 kv_head = 0; kv_head < kv_heads; kv_head++)
                for (i64 first = start; first < end; first += TILE) {
                    Pair softmax[SUMS + size];
                    attend_part(plan, &layer, (Tile){segment, kv_head, first}, 0, 1, softmax);
                    finish_tile(plan, &layer, (Tile){segment, kv_head, first}, 1, softmax);
                }
        }
    }
}
