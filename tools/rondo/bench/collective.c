/* The table of a collective: every type, operator, root and size that was asked for. */
#include "rondo/bench/report.h"
#include "util/util.h"

#include <stdlib.h>

/* The values that an option stands for. */
struct choices {
    int first;
    int last;
};

static struct choices choices_of(int value, int count) {
    return value == EVERY ? (struct choices){0, count - 1} : (struct choices){value, value};
}

static int iterations_for(const struct worker *worker, const struct workload *workload) {
    if (worker->options->iterations != AUTOMATIC) {
        return worker->options->iterations;
    }
    const struct device *device = worker->device;
    const size_t fitting = device->pass_bytes / max_size(workload_bytes(workload), 1);
    return (int)max_size(min_size(fitting, (size_t)device->most_iterations),
                         (size_t)device->least_iterations);
}

/* The libraries alternate pass by pass, so that a change in the machine's state hits all. */
static void measure(struct library *const *libraries, int library_count, struct row *row) {
    const struct worker *worker = libraries[0]->worker;
    const struct options *options = worker->options;
    const int passes = options->passes == AUTOMATIC ? worker->device->passes : options->passes;
    const int warmups = options->warmups == AUTOMATIC ? row->iterations / 2 + 1 : options->warmups;
    double(*times)[MAX_PASSES] = allocate_or_die((size_t)library_count, sizeof *times);

    for (int i = 0; i < library_count; i++) {
        library_load(libraries[i], &row->workload);
        if (warmups) {
            library_time(libraries[i], warmups);
        }
    }
    for (int pass = 0; pass < passes; pass++) {
        for (int turn = 0; turn < library_count; turn++) {
            const int i = (pass + turn) % library_count;
            times[i][pass] = library_time(libraries[i], row->iterations);
        }
    }
    for (int i = 0; i < library_count; i++) {
        struct result *result = &row->results[i][row->workload.placement];
        result->is_measured = true;
        result->microseconds = median(times[i], passes);
        for (int check = 0; check < options->checks; check++) {
            result->wrong += library_check(libraries[i], &row->workload);
        }
    }
    free(times);
}

static void measure_sizes(struct library *const *libraries, int library_count,
                          const struct workload *workload, struct report *report) {
    const struct worker *worker = libraries[0]->worker;
    const struct options *options = worker->options;
    const struct choices placements = choices_of(options->placement, PLACEMENT_COUNT);
    for (int size = 0; size < options->size_count; size++) {
        worker_await_turn(worker);
        struct row row = {.workload = *workload};
        workload_set_size(&row.workload, options->sizes[size]);
        row.iterations = iterations_for(worker, &row.workload);
        for (int placement = placements.first; placement <= placements.last; placement++) {
            row.workload.placement = placement;
            if (placement == OUT_OF_PLACE || collective_runs_in_place(workload->kind)) {
                measure(libraries, library_count, &row);
            }
        }
        report_row(report, &row);
    }
}

size_t measure_collective(struct library *const *libraries, int library_count) {
    const struct options *options = libraries[0]->worker->options;
    const struct kind_info *kind = &kind_table[options->kind];
    const int rank_count = options_rank_count(options);
    const struct choices types = choices_of(options->type, NCCL_TYPE_COUNT);
    const struct choices ops = choices_of(kind->reduces ? options->op : OP_COPY, NCCL_OP_COUNT);
    const struct choices roots = kind->rooted == ROOTED_NOT ? (struct choices){-1, -1}
                                                            : choices_of(options->root, rank_count);

    struct report report;
    report_begin(&report, libraries, library_count);
    report_headings(&report);
    for (int cycle = 0; cycle < options->cycles; cycle++) {
        for (int type = types.first; type <= types.last; type++) {
            for (int op = ops.first; op <= ops.last; op++) {
                for (int root = roots.first; root <= roots.last; root++) {
                    const struct workload workload = {.kind = options->kind,
                                                      .type = type,
                                                      .op = op,
                                                      .root = root,
                                                      .rank_count = rank_count};
                    measure_sizes(libraries, library_count, &workload, &report);
                }
            }
        }
    }
    worker_await_turn(libraries[0]->worker); /* shutting down would disturb the others */
    report_totals(&report);
    report_end(&report);
    return report.wrong;
}
