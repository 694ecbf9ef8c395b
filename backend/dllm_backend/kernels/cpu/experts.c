// A layer's experts, with threads across the experts. Each has few rows, so a thread streams its
// matrices whole and waits for no other.
#include <omp.h>
#include <stdlib.h>

#include "gating.h"
#include "matrix.h"

#define MIN_JOB_ROWS 24  // with fewer, reading the weights again would cost more than it evens out

// Mirrors _Layer in calls.py.
typedef struct {
    const Matrix *gate_up, *down;  // [experts]
    i64 experts, top_k, is_gelu, matmul_scratch_bytes;
} Layer;

// Some of one expert's routes. A route is a row's choice: row * top_k + choice.
typedef struct {
    int32_t expert, first, count;
} Job;

// Where each part of the scratch starts, in bytes. The last three are within a thread's own.
typedef struct {
    i64 routes, jobs, threads, per_thread, gate_and_up, inner, matmul;
} Room;

static Room room_for(const Layer *layer, i64 rows) {
    const i64 hidden = layer->down->outputs, size = layer->gate_up->outputs / 2;
    const i64 routes = rows * layer->top_k, height = MIN(rows, CACHED_ROWS), line = 64;
    Room room;
    room.routes = roundup(routes * hidden * sizeof(float), line);  // after each route's answer
    room.jobs = room.routes + roundup(routes * sizeof(int32_t), line);
    room.threads = room.jobs + roundup(routes * sizeof(Job), line);
    room.gate_and_up = roundup(height * hidden * sizeof(float), line);  // after the job's inputs
    room.inner = room.gate_and_up + roundup(height * 2 * size * sizeof(float), line);
    room.matmul = room.inner + roundup(height * size * sizeof(float), line);
    room.per_thread = room.matmul + roundup(layer->matmul_scratch_bytes, line);
    return room;
}

i64 experts_scratch_bytes(const Layer *layer, i64 rows) {
    const Room room = room_for(layer, rows);
    return room.threads + omp_get_max_threads() * room.per_thread;
}

static int larger_first(const void *a, const void *b) {
    const Job *first = a, *second = b;
    return second->count != first->count ? second->count - first->count : first->first - second->first;
}

// Sorts the routes by expert, and returns the number of jobs. A favourite expert gets several.
static i64 plan_jobs(const Layer *layer, const i64 *chosen, i64 count, int32_t *routes, Job *jobs) {
    const i64 max_rows = MIN(CACHED_ROWS, MAX(MIN_JOB_ROWS, count / (4 * omp_get_max_threads())));
    int32_t next[layer->experts];
    i64 num_jobs = 0, first = 0;
    memset(next, 0, sizeof next);
    EACH(route, count) next[chosen[route]]++;
    EACH(expert, layer->experts) {
        const i64 rows = next[expert], parts = howmany(rows, max_rows);
        EACH(part, parts) {
            const i64 top = rows * part / parts;
            jobs[num_jobs++] = (Job){expert, first + top, rows * (part + 1) / parts - top};
        }
        next[expert] = first;
        first += rows;
    }
    EACH(route, count) routes[next[chosen[route]]++] = route;
    qsort(jobs, num_jobs, sizeof *jobs, larger_first);
    return num_jobs;
}

// Writes one row of a matmul's inputs, in the type that it reads.
static inline void set_input(const Matrix *matrix, float *inputs, int row, const float *values) {
    float *to = inputs + row * matrix->inputs;
    if (matrix->kind == PAIRS) EACH(i, 2 * matrix->inputs) store_one(to, i, 2, values[i]);
    else memcpy(to, values, matrix->inputs * sizeof *to);
}

static void run_job(const Layer *layer, Job job, const float *x, char *scratch, Room room, int thread) {
    const Matrix *gate_up = layer->gate_up + job.expert, *down = layer->down + job.expert;
    const i64 hidden = down->outputs, size = gate_up->outputs / 2;
    const int32_t *routes = (const int32_t *)(scratch + room.routes) + job.first;
    char *own = scratch + room.threads + thread * room.per_thread;
    float *rows = (float *)own, *gate_and_up = (float *)(own + room.gate_and_up);
    float *inner = (float *)(own + room.inner), *answers = (float *)scratch, gated[size];

    EACH(row, job.count) set_input(gate_up, rows, row, x + routes[row] / layer->top_k * hidden);
    gate_up->multiply(gate_up, rows, own + room.matmul, gate_and_up, job.count, 0);
    EACH(row, job.count) {
        gate_row(gate_and_up + row * 2 * size, gated, size, 4, layer->is_gelu);
        set_input(down, inner, row, gated);
    }
    down->multiply(down, inner, own + room.matmul, rows, job.count, 0);
    EACH(row, job.count) memcpy(answers + routes[row] * hidden, rows + row * hidden, hidden * sizeof *rows);
}

// x, out: [rows, hidden]; chosen, shares: [rows, top_k]. A row's answers are summed in the order of
// its choices, so its result depends neither on its batch nor on the threads.
void experts(const Layer *layer, const float *x, const i64 *chosen, const float *shares, char *scratch,
             float *out, i64 rows) {
    const i64 hidden = layer->down->outputs, top_k = layer->top_k;
    const Room room = room_for(layer, rows);
    Job *jobs = (Job *)(scratch + room.jobs);
    const i64 num_jobs = plan_jobs(layer, chosen, rows * top_k, (int32_t *)(scratch + room.routes), jobs);
    if (2 * num_jobs < omp_get_max_threads()) {  // then the threads share each matmul instead
        EACH(job, num_jobs) run_job(layer, jobs[job], x, scratch, room, 0);
    } else {  // within these threads, a matmul starts none of its own
#pragma omp parallel for schedule(dynamic)
        EACH(job, num_jobs) run_job(layer, jobs[job], x, scratch, room, omp_get_thread_num());
    }
#pragma omp parallel for if (rows * hidden > WORTH_THREADS)
    EACH(row, rows) {
        float *restrict sum = out + row * hidden;
        memset(sum, 0, hidden * sizeof *sum);
        for (i64 route = row * top_k; route < (row + 1) * top_k; route++) {
            const float *answer = (const float *)scratch + route * hidden;
            EACH(i, hidden) sum[i] += shares[route] * answer[i];
        }
    }
}
