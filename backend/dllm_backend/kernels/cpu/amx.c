// The bfloat16 and int8 matmuls on Intel's matrix unit. A tile register holds up to 16 rows of 64
// bytes, and one instruction adds the product of two tiles to a third. Its inputs have fewer bits
// than ours, so each of ours is split into parts that add up to it, and nothing is rounded away.
#include "int8.h"
#if !(defined __AMX_BF16__ && defined __AMX_INT8__ && defined __AVX512BW__)
i64 enable_amx(void) { return 0; }
#else
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#define AMX_ROWS 16
#define AMX_BYTES 64
#define AMX_TILE (AMX_ROWS * AMX_BYTES)
// The inputs that are multiplied at once. Their parts stay in the L2 cache beside the weights.
#define SLICE_ROWS 96
#define SLICE_DEPTH 2048
_Static_assert(SLICE_ROWS <= CACHED_ROWS, "linear/cpu.py sizes the scratch by CACHED_ROWS");
#define OUTPUTS (2 * LANES)  // in a panel: two tiles of weights
#define PARTS 3              // of a float32, whose 24 significant bits are three times a bfloat16's

// Linux lends the tile registers only to a process that asks.
i64 enable_amx(void) {
    const int request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

// Tiles 0 to 3 hold sums and 4 and 5 inputs, of `height` rows. 6 and 7 hold weights. Each thread
// has its own tiles, whose shapes torch's kernels change too, so every matmul sets them anew.
static inline void shape_tiles(int height) {
    struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    EACH(tile, 8) {
        shapes.bytes[tile] = AMX_BYTES;
        shapes.rows[tile] = tile < 6 ? height : AMX_ROWS;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes) : "memory");
}

// gcc does not know that the instructions on tiles read and write memory.
static inline void order_memory(void) { asm volatile("" : : : "memory"); }

// The next panel, which is fetched at a pace that spreads it over this one's steps.
typedef struct {
    const char *next;
    i64 stretch, pace;  // in bytes
} Ahead;

static inline Ahead ahead_of(const char *next_panel, i64 steps, int rounds) {
    return (Ahead){next_panel, steps * 2 * AMX_TILE / STRETCHES, howmany(2 * AMX_TILE / STRETCHES, rounds)};
}

static inline void fetch_some(Ahead *ahead) {
    const char *end = ahead->next + ahead->pace;
    for (uintptr_t line = roundup((uintptr_t)ahead->next, 64); line < (uintptr_t)end; line += 64)
        EACH(s, STRETCHES) __builtin_prefetch((const char *)line + s * ahead->stretch, 0, 2);
    ahead->next = end;
}

// Writes a row's part `p` of step `s` at parts[(s * PARTS + p) * height].
static inline void split_row(const float *x, i64 size, __m256i (*parts)[2], int height) {
    for (i64 i = 0; i < roundup(size, 2 * LANES); i += LANES) {
        const __mmask16 exists = (1 << MAX(0, MIN(LANES, size - i))) - 1;
        Lanes rest = _mm512_maskz_loadu_ps(exists, x + i);
        EACH(part, PARTS) {
            const Words upper = (Words)rest & 0xffff0000;
            parts[(i / (2 * LANES) * PARTS + part) * height][i / LANES % 2] =
                _mm512_cvtepi32_epi16((__m512i)(upper >> 16));
            rest -= (Lanes)upper;
        }
    }
}

// One tile of rows, or with `is_pair` two, times a panel.
static inline void multiply_bfloat16(int is_pair, const char *x, int height, const char *panel,
                                     i64 steps, Ahead *ahead, float sums[][OUTPUTS]) {
    const i64 part_bytes = height * AMX_BYTES, tile_bytes = steps * PARTS * part_bytes;
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    for (i64 step = 0; step < steps; step++, panel += 2 * AMX_TILE) {
        fetch_some(ahead);
        _tile_loadd(6, panel, AMX_BYTES);
        _tile_loadd(7, panel + AMX_TILE, AMX_BYTES);
#pragma GCC unroll 3
        for (int part = 0; part < PARTS; part++, x += part_bytes) {
            _tile_loadd(4, x, AMX_BYTES);
            _tile_dpbf16ps(0, 4, 6);
            _tile_dpbf16ps(1, 4, 7);
            if (!is_pair) continue;
            _tile_loadd(5, x + tile_bytes, AMX_BYTES);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, sums[0], sizeof *sums);
    _tile_stored(1, sums[0] + LANES, sizeof *sums);
    if (is_pair) {
        _tile_stored(2, sums[height], sizeof *sums);
        _tile_stored(3, sums[height] + LANES, sizeof *sums);
    }
    order_memory();
}

// `depth` inputs of `count` rows. `x` and `weights` point at the first of them.
static void multiply_slice(const float *x, char *scratch, const char *weights, float *out, int count,
                           i64 depth, i64 size, i64 outputs, i64 adds) {
    const i64 steps = howmany(depth, 32), panel_bytes = howmany(size, 32) * 2 * AMX_TILE;
    const int tiles = howmany(count, AMX_ROWS), height = howmany(count, tiles);
    const i64 tile_bytes = steps * PARTS * height * AMX_BYTES;
#pragma omp parallel if (depth * outputs > WORTH_THREADS)
    {
        shape_tiles(height);
#pragma omp for
        EACH(row, count) {
            char *to = scratch + row / height * tile_bytes + row % height * AMX_BYTES;
            split_row(x + row * size, depth, (void *)to, height);
        }
#pragma omp for nowait schedule(guided)
        for (i64 first = 0; first < outputs; first += OUTPUTS) {
            const char *panel = weights + first / OUTPUTS * panel_bytes;
            Ahead ahead = ahead_of(panel + panel_bytes, steps, howmany(tiles, 2));
            for (int tile = 0; tile < tiles; tile += 2) {
                const char *parts = scratch + tile * tile_bytes;
                _Alignas(64) float sums[2 * AMX_ROWS][OUTPUTS];
                multiply_bfloat16(tile + 1 < tiles, parts, height, panel, steps, &ahead, sums);
                EACH(row, MIN(2 * height, count - tile * height)) {
                    float *to = out + (tile * height + row) * outputs + first;
                    if (adds) EACH(o, MIN(OUTPUTS, outputs - first)) to[o] += sums[row][o];
                    else if (first + OUTPUTS <= outputs) memcpy(to, sums[row], sizeof *sums);
                    else memcpy(to, sums[row], (outputs - first) * sizeof *to);
                }
            }
        }
        _tile_release();
    }
}

// values: [panels, steps, 2, 16 pairs, LANES, 2]; scratch: [tiles, steps, PARTS, height, 32].
void amx_bfloat16_matmul(const Matrix *matrix, const float *x, void *scratch, float *out, i64 rows, i64 adds) {
    const i64 size = matrix->inputs, outputs = matrix->outputs;
    const char *weights = matrix->values;
    for (i64 top = 0; top < rows; top += SLICE_ROWS)
        for (i64 start = 0; start < size; start += SLICE_DEPTH)
            multiply_slice(x + top * size + start, scratch, weights + start * OUTPUTS * 2,
                           out + top * outputs, MIN(SLICE_ROWS, rows - top),
                           MIN(SLICE_DEPTH, size - start), size, outputs, adds || start);
}

// Writes a row's upper bytes of step `s` at bytes[2 * s * height], and its lower ones a tile later.
static inline float round_to_bytes(const float *x, i64 size, uint8_t (*bytes)[AMX_BYTES], int height) {
    int16_t rounded[roundup(size, AMX_BYTES)];
    memset(rounded, 0, sizeof rounded);
    const float step = round_row(x, rounded, size);
    for (i64 start = 0; start < size; start += AMX_BYTES, bytes += 2 * height)
#pragma omp simd
        EACH(i, AMX_BYTES) {
            bytes[0][i] = rounded[start + i] >> 8;
            bytes[height][i] = rounded[start + i];
        }
    return step;
}

// sums: [height, 2, OUTPUTS], of the upper bytes and of the lower.
static inline void multiply_int8(const char *x, int height, const char *panel, i64 steps,
                                 Ahead *ahead, uint32_t sums[][2][OUTPUTS]) {
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    for (i64 step = 0; step < steps; step++, panel += 2 * AMX_TILE) {
        fetch_some(ahead);
        _tile_loadd(4, x + 2 * step * height * AMX_BYTES, AMX_BYTES);
        _tile_loadd(6, panel, AMX_BYTES);
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(7, panel + AMX_TILE, AMX_BYTES);
        _tile_dpbssd(1, 4, 7);
        _tile_loadd(5, x + (2 * step + 1) * height * AMX_BYTES, AMX_BYTES);
        _tile_dpbusd(2, 5, 6);
        _tile_dpbusd(3, 5, 7);
    }
    _tile_stored(0, sums[0][0], sizeof *sums);
    _tile_stored(1, sums[0][0] + LANES, sizeof *sums);
    _tile_stored(2, sums[0][1], sizeof *sums);
    _tile_stored(3, sums[0][1] + LANES, sizeof *sums);
    order_memory();
}

// Gives exactly int8_matmul's results. scratch: [tiles, steps, 2, height, 64];
// values: [panels, steps, 2, 16 quads, LANES, 4].
void amx_int8_matmul(const Matrix *matrix, const float *x, void *room, float *out, i64 rows, i64 adds) {
    const i64 size = matrix->inputs, outputs = matrix->outputs;
    const char *weights = matrix->values;
    const float *weight_steps = matrix->row_scales;
    char *scratch = room;
    const i64 steps = howmany(size, AMX_BYTES), panel_bytes = steps * 2 * AMX_TILE;
    for (; rows > 0; rows -= SLICE_ROWS, x += SLICE_ROWS * size, out += SLICE_ROWS * outputs) {
        const int count = MIN(rows, SLICE_ROWS);
        const int tiles = howmany(count, AMX_ROWS), height = howmany(count, tiles);
        const i64 tile_bytes = steps * 2 * height * AMX_BYTES;
        float row_steps[SLICE_ROWS];
#pragma omp parallel if (size * outputs > WORTH_THREADS)
        {
            shape_tiles(height);
#pragma omp for
            EACH(row, count) {
                char *to = scratch + row / height * tile_bytes + row % height * AMX_BYTES;
                row_steps[row] = round_to_bytes(x + row * size, size, (void *)to, height);
            }
#pragma omp for nowait schedule(guided)
            for (i64 first = 0; first < outputs; first += OUTPUTS) {
                const char *panel = weights + first / OUTPUTS * panel_bytes;
                Ahead ahead = ahead_of(panel + panel_bytes, steps, tiles);
                for (int tile = 0, row = 0; tile < tiles; tile++) {
                    _Alignas(64) uint32_t sums[AMX_ROWS][2][OUTPUTS];
                    multiply_int8(scratch + tile * tile_bytes, height, panel, steps, &ahead, sums);
                    for (int r = 0; r < height && row < count; r++, row++)
#pragma omp simd
                        EACH(o, MIN(OUTPUTS, outputs - first))
                            out[row * outputs + first + o] = (int32_t)(256 * sums[r][0][o] + sums[r][1][o])
                                                             * weight_steps[first + o] * row_steps[row];
                }
            }
            _tile_release();
        }
    }
}
#endif
