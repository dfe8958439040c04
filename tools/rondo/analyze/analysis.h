/* From paths to everything that a report shows. */
#pragma once

#include "rondo/analyze/model.h"
#include "util/types.h"

#include <regex.h>
#include <string.h>

/* ---- kinds.c: what a name in a trace says about communication ---- */

/* Beyond those of enum kind. */
enum {
    KIND_SEND_RECV = KIND_COUNT,
    KIND_PEER_COPY, /* between GPUs, by a copy engine */
    KIND_OTHER
};

/* The user's, for more names that mean communication. */
NAMED_ARRAY(patterns, regex_t);

bool matches_pattern(const struct patterns *patterns, const char *name);

bool is_communication_kernel(const char *name);
bool is_paddle_communication(const char *operator_name);
bool is_peer_copy(const char *name);

/* These take the name of an HLO operation, or its category. */
bool is_xla_collective(const char *operation);
bool is_xla_copy(const char *operation);
bool is_xla_control_flow(const char *operation);

/* Traits with the kind that the name suggests, and nothing else known. */
struct traits traits_of_name(const char *name);

const char *kind_name(int kind);

/* The bytes of `count` elements, for a type as PyTorch or NCCL spell it; or UNKNOWN. */
int64_t bytes_of(int64_t count, const char *type);

/* UNKNOWN if either is, or if the product is absurd. */
int64_t multiply_sizes(int64_t a, int64_t b);

/* ---- What the user asks for ---- */

struct step_range {
    int64_t first;
    int64_t last;
};

NAMED_ARRAY(step_ranges, struct step_range);

struct request {
    struct patterns patterns;
    struct step_ranges steps; /* none means all */
    bool keeps_spans;         /* only a timeline needs them */
};

/* ---- folder/: which files there are, and which ranks they make ---- */

/* Adds a file, or the files under a folder. The analysis starts as zeros. */
void analysis_add_path(struct analysis *analysis, const char *path);

/* Leaves out copies, and files of other kinds. */
void choose_inputs(struct analysis *analysis);

/* Once all files are read: leaves one rank for each number, in order. */
void number_ranks(struct analysis *analysis);

/* ---- analysis.c: reads the files on all cores, and runs the passes below ---- */

/* Returns false if there are errors. */
bool analysis_run(struct analysis *analysis, const struct request *request);

void analysis_free(struct analysis *analysis);

/* ---- read.c: one file becomes its traces and ranks, or its errors ---- */

void input_read(struct input *input, const struct request *request);
void input_free(struct input *input);

/* ---- figures.c: a rank's work goes into steps, whose figures are added up ---- */

/* The time of a launch that the trace lacks. */
#define NO_LAUNCH INT64_MIN

struct marker {
    struct interval time;
    const char *label;
};

NAMED_ARRAY(markers, struct marker);

/* Comes first. With no markers there is one step, "0", which holds everything. */
void rank_set_steps(struct rank *rank, struct markers *markers);

/*
 * Adds the span to the step that holds `launch`, if there is one. `traits` makes it a collective
 * too, which is returned; it stays in place until the next call.
 */
struct collective *rank_add_span(struct rank *rank, struct span span, int64_t launch,
                                 const struct traits *traits);

/* Comes last. It leaves out the steps that are not picked, if any are. */
void rank_add_figures(struct rank *rank, const struct step_ranges *picked);

/* Takes over an iteration of a later recording. It is dropped if it overlaps the last. */
void rank_append_iteration(struct rank *rank, struct iteration *iteration);

void figures_add(struct figures *sum, const struct figures *more);
void rank_free(struct rank *rank);

/* ---- matches.c and clocks.c: the same collective is found on each rank ---- */

struct member {
    struct rank *rank;
    struct collective *collective;
    union {
        int64_t order; /* in its series, until the matches are found */
        int64_t lead;  /* from then on: how long before the last member it arrived */
    };
};

/* Two or more members, in the order of their ranks. A send and its receive are one too. */
struct match {
    struct member *items;
    size_t count;
};

struct matches {
    ARRAY(struct member) members;
    ARRAY(struct match) matches;
};

void matches_find(struct matches *matches, struct analysis *analysis);

/* Sets each trace's offset. */
void align_clocks(struct analysis *analysis, const struct matches *matches);

/* ---- causes/: who holds the job up, why, and what it costs ---- */

/* Runs the two above, and all of causes/causes.h that concerns several ranks. */
void compare_ranks(struct analysis *analysis);

/* Adds one end of a message to the sample, which is the same at both ends. */
void packets_add(struct packets *packets, struct packet packet, int64_t number_on_link);

/* Whether the step counts in means: a first step that holds the job's start does not. */
static inline bool is_steady_step(const struct analysis *analysis, const struct step *step) {
    return !analysis->startup_step || strcmp(step->label, analysis->startup_step) != 0;
}

/* ---- totals.c: the collectives are added up by kind and size, and by group ---- */

void add_totals(struct analysis *analysis);

/* ---- findings.c: the figures in plain words ---- */

void add_findings(struct analysis *analysis);
