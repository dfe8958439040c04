/*
 * Who holds a job up, why, and what it costs.
 *
 * A rank's time is either blocked by a collective or its own. Waiting spreads from rank to rank,
 * but own time does not, so a straggler is a rank with more own time than the others.
 */
#pragma once

#include "rondo/analyze/analysis.h"

/* ---- While a file's spans are at hand ---- */

/* iterations.c. The spans are in order, and `computation` is merged. It sorts the collectives by
 * issue. */
void rank_add_iterations(struct rank *rank, const struct intervals *computation);

/* blocking.c. It sets each collective's `queued`, and sorts them by issue. */
void find_issues(struct rank *rank);

/* The index of the first collective that was issued at this time or later. */
size_t first_issued_from(const struct rank *rank, int64_t time);

/* Says of each collective whether it blocked the rank, and returns all such time, merged. */
struct intervals find_blocking(struct rank *rank, const struct intervals *computation);

/* activities.c */
void find_activities(struct rank *rank, const struct intervals *blocked);
bool is_same_activity(const struct activity *a, const struct activity *b);

/* ---- Across the ranks ---- */

enum {
    /* One thing follows another promptly if the delay is within the wait divided by this. */
    PROMPT_DIVISOR = 8,
    STEP_DIVISOR = 10,   /* a rank or a link is slow if it loses more than a step divided by this */
    NOTABLE_DIVISOR = 20 /* of the step time */
};

static inline bool is_transfer(int kind) {
    return kind == KIND_SEND || kind == KIND_RECV || kind == KIND_SEND_RECV;
}

/* Collectives with the same key run one after another. */
static inline uint64_t queue_key(const struct traits *traits) {
    const uint64_t direction = is_transfer(traits->kind) ? (uint64_t)traits->kind : 0;
    const uint64_t lane = direction << 32 | (uint32_t)traits->peer;
    return hash_bytes(traits->group, &lane, sizeof lane);
}

/* Whether no rank can finish before all have started. */
static inline bool is_synchronising(int kind) {
    return kind == KIND_OTHER || (kind < COLLECTIVE_COUNT && kind_table[kind].rooted == ROOTED_NOT);
}

static inline int64_t on_common_clock(const struct rank *rank, int64_t time) {
    return add_times(time, add_times(rank->trace->span_shift, rank->trace->offset));
}

static inline bool is_compared(const struct iteration *iteration) {
    return iteration->job_iteration != UNKNOWN && iteration->part != SETUP;
}

static inline int64_t step_length(const struct iteration *iteration) {
    return length_of((struct interval){iteration->step_start, iteration->time.end});
}

/* groups.c. Splits the matches of unnamed groups that cannot have been one collective. */
void infer_groups(struct matches *matches, struct analysis *analysis);

/* waits.c. The first sets the members' leads, and the second needs the stragglers. */
void find_waits(struct analysis *analysis, const struct matches *matches);
void find_delays(struct analysis *analysis, const struct matches *matches);

/* components.c. For each rank, the number of its connected component. The caller frees the list. */
int *find_components(struct analysis *analysis, const struct matches *matches);

struct rank_iteration {
    struct rank *rank;
    struct iteration *iteration;
    int component;
};

/* The same iteration on two or more ranks that work together, from the least own time up. */
struct job_iteration {
    struct rank_iteration *items;
    size_t count;
};

struct job_iterations {
    ARRAY(struct rank_iteration) members;
    ARRAY(struct job_iteration) list;
    int *components;
};

/* losses.c. It sets what each iteration says of the other ranks. */
void find_losses(struct job_iterations *job_iterations, struct analysis *analysis,
                 const struct matches *matches);
void job_iterations_free(struct job_iterations *job_iterations);

/* stragglers.c */
void find_stragglers(struct analysis *analysis, const struct job_iterations *job_iterations);

/* reasons.c */
void find_reasons(struct analysis *analysis, const struct job_iterations *job_iterations);

/* links.c. It leaves them in the order of their senders. */
void find_slow_links(struct analysis *analysis);

/*
 * mending.c. How much shorter each stretch of the rank's own time would be, were it as fast as the
 * others. A stretch ends at the step's start, at each collective's issue, and at the iteration's
 * end.
 */
void find_savings(struct times *savings, const struct rank *rank, const struct iteration *iteration,
                  const struct job_iteration *job_iteration);

/* replay.c */
void predict_step_times(struct analysis *analysis, const struct matches *matches,
                        const struct job_iterations *job_iterations);
