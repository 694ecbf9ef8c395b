// The fused sampler. A token's weight is exp((logit - best) / temperature), so the best has 1.
#include <omp.h>

#ifdef __AVX512BW__
#pragma GCC target("prefer-vector-width=512")
#endif
#include "common.h"

#define MIN_EXPONENT -32.0f  // no noise lifts a token from below this, and its mass is nothing
#define ROUNDS 16              // each quarters the range, and the last is finer than a float
#define CHUNK 1024             // sums are float within a chunk, and double across chunks
#define EACH_CHUNK(start, size) for (int32_t start = 0; start < size; start += CHUNK)

typedef struct { float temperature, top_p, top_k, min_p, sampled_confidence; } Sampling;

static inline uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
}

static inline float uniform(uint32_t key, uint32_t token) {
    float u = ((int32_t)(scramble(key ^ scramble(token)) & INT32_MAX) + 0.5f) * 0x1p-31f;
    return u < 1 - 0x1p-24f ? u : 1 - 0x1p-24f;
}

static inline float sum_lanes(Lanes x) {
    union { Lanes whole; float each[LANES]; } lanes = {x};
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    EACH(lane, LANES) sum += lanes.each[lane];
    return sum;
}

// For each of three edges, the count or the mass of the weights that reach it.
static inline void measure(const float *weights, int32_t size, int counts, const float edges[3],
                           double totals[3]) {
    const Lanes zeros = {0};
    EACH(j, 3) totals[j] = 0;
    EACH_CHUNK(start, size) {
        Lanes sums[3] = {0};
        for (int32_t i = start; i < MIN(start + CHUNK, size); i += LANES) {
            Lanes weight;
            memcpy(&weight, weights + i, sizeof weight);
            EACH(j, 3) sums[j] += pick(weight >= edges[j], counts ? zeros + 1 : weight, zeros);
        }
        EACH(j, 3) totals[j] += sum_lanes(sums[j]);
    }
}

static inline double mass_from(const float *weights, int32_t size, float cutoff) {
    double totals[3];
    measure(weights, size, 0, (float[]){cutoff, cutoff, cutoff}, totals);
    return totals[0];
}

// The exponent, from `low` up, at which the fewest best tokens have a count or mass of `target`.
static inline float find_cutoff(const float *weights, int32_t size, int counts, double target,
                                float low) {
    float high = 0;
    EACH(round, ROUNDS) {
        float exponents[3], edges[3];
        double totals[3];
        EACH(j, 3) edges[j] = exp_negative(exponents[j] = low + (high - low) * (j + 1) / 4);
        measure(weights, size, counts, edges, totals);
        int enough = 0;
        while (enough < 3 && totals[enough] >= target) enough++;
        if (enough < 3) high = exponents[enough];
        if (!enough--) continue;
        low = exponents[enough];
        // If what is over the target is less than any one token, then no token can go.
        if (totals[enough] - (counts ? 1 : edges[enough]) < target) break;
    }
    return low;
}

// The token with the highest scaled logit plus Gumbel noise, of those whose weight reaches `cutoff`.
static inline int32_t draw(const float *logits, const float *weights, int32_t size, float best,
                           float temperature, float cutoff, uint32_t key) {
    float top_score = -INFINITY, bar = 0;
    int32_t winner = 0;
    EACH_CHUNK(start, size) {
        // The noise is at most -log(uniform), so a token can win only if its weight over its
        // uniform reaches exp(top_score). Few do, and only they pay for the logarithms.
        const int32_t end = MIN(start + CHUNK, size);
        int32_t may_win = 0;
#pragma omp simd reduction(| : may_win)
        for (int32_t i = start; i < end; i++)
            may_win |= (weights[i] >= cutoff) & (weights[i] >= bar * uniform(key, i));
        for (int32_t i = start; may_win && i < end; i++) {
            const float u = uniform(key, i);
            if (weights[i] < bar * u || weights[i] < cutoff) continue;
            const float score = (logits[i] - best) / temperature - logf(-log1pf(-u));
            if (score > top_score) top_score = score, winner = i, bar = 0.999f * expf(score);
        }
    }
    return winner;
}

// Returns the first index of the best logit.
static inline int32_t summarize(const float *logits, int32_t size, float *best, float *log_total) {
    float top = -INFINITY;
    int32_t first = size - 1;
    double total = 0;
#pragma omp simd reduction(max : top)
    for (int32_t i = 0; i < size; i++) top = logits[i] > top ? logits[i] : top;
#pragma omp simd reduction(+ : total) reduction(min : first)
    for (int32_t i = 0; i < size; i++) {
        total += exp_negative(logits[i] - top);
        int32_t index = logits[i] == top ? i : INT32_MAX;
        first = index < first ? index : first;
    }
    *best = top, *log_total = top + logf(total);
    return first;
}

// The smallest weight that top-k, top-p and min-p leave.
static inline float min_weight(const float *weights, int32_t size, Sampling sampling) {
    float low = MIN_EXPONENT;
    if (0 < sampling.top_k && sampling.top_k < size)
        low = find_cutoff(weights, size, 1, sampling.top_k, low);
    if (sampling.top_p < 1) {
        const double target = sampling.top_p * mass_from(weights, size, exp_negative(low));
        low = find_cutoff(weights, size, 0, target, low);
    }
    return MAX(exp_negative(low), sampling.min_p);
}

// logits: [rows, size]; scratch: [threads, size + LANES]; the rest: [rows].
void sample(const float *logits, const float *mask_logit, const Sampling *sampling,
            const uint32_t *keys, float *scratch, i64 *tokens, float *confidence, float *log_total,
            float *floor, i64 rows, i64 size, i64 threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows * size > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const float *x = logits + row * size, temperature = sampling[row].temperature;
        float best, words, *weights = scratch + omp_get_thread_num() * (size + LANES);
        tokens[row] = summarize(x, size, &best, &words);
        const float mask = mask_logit[row], larger = MAX(words, mask);
        log_total[row] = larger + logf(expf(words - larger) + expf(mask - larger));
        confidence[row] = expf(best - log_total[row]);
        floor[row] = -INFINITY;
        if (temperature <= 0 || !isfinite(log_total[row])) continue;

        const float sharpness = 1 / temperature;
#pragma omp simd
        for (i64 i = 0; i < size; i++) weights[i] = exp_negative((x[i] - best) * sharpness);
        memset(weights + size, 0, sizeof(Lanes));  // `measure` reads whole vectors
        const float cutoff = min_weight(weights, size, sampling[row]);
        floor[row] = best + temperature * logf(cutoff);
        tokens[row] = draw(x, weights, size, best, temperature, cutoff, keys[row]);
        confidence[row] = sampling[row].sampled_confidence
                              ? weights[tokens[row]] / mass_from(weights, size, cutoff)
                              : expf(x[tokens[row]] - log_total[row]);
    }
}

// In place: cap * tanh(logit / cap).
void softcap(float *logits, i64 count, float cap) {
#pragma omp parallel for simd if (parallel : count > WORTH_THREADS)
    for (i64 i = 0; i < count; i++) {
        const float small = exp_negative(fabsf(logits[i]) * (-2 / cap));
        logits[i] = copysignf(cap * (1 - small) / (1 + small), logits[i]);
    }
}

// Returns the sum of the weights, and in `moment` that of each weight times its exponent.
static inline double weigh(const float *logits, float *weights, int32_t size, float best,
                           float temperature, double *moment) {
    const float sharpness = 1 / temperature;
    double mass = *moment = 0;
    EACH_CHUNK(start, size) {
        float own_mass = 0, own_moment = 0;
#pragma omp simd reduction(+ : own_mass, own_moment)
        for (int32_t i = start; i < MIN(start + CHUNK, size); i++) {
            const float exponent = (logits[i] - best) * sharpness;
            const float counted = exponent < MIN_EXPONENT ? 0 : exponent;
            own_mass += weights[i] = exponent < MIN_EXPONENT ? 0 : exp_negative(counted);
            own_moment += weights[i] * counted;
        }
        mass += own_mass, *moment += own_moment;
    }
    return mass;
}

// logits, probabilities: [rows, size]; temperatures: [rows, 2]; the rest: [rows].
void temper(const float *logits, const float *best, const float *temperatures, const uint32_t *keys,
            i64 *tokens, float *entropy, float *probabilities, i64 rows, i64 size) {
#pragma omp parallel for schedule(dynamic) if (rows * size > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const float *x = logits + row * size, own = temperatures[2 * row], of_draw = temperatures[2 * row + 1];
        float *weights = probabilities + row * size;
        double moment, mass = weigh(x, weights, size, best[row], of_draw, &moment);
        tokens[row] = draw(x, weights, size, best[row], of_draw, exp_negative(MIN_EXPONENT), keys[row]);
        if (own != of_draw) mass = weigh(x, weights, size, best[row], own, &moment);
        entropy[row] = log(mass) - moment / mass;
        const float share = 1 / mass;
#pragma omp simd
        for (i64 i = 0; i < size; i++) weights[i] *= share;
    }
}
