/* `rondo bench setup`: the time and memory that a communicator takes. */
#include "rondo/bench/nccl.h"
#include "rondo/bench/report.h"
#include "util/clock.h"
#include "util/system.h"
#include "util/util.h"

#include <errno.h>
#include <string.h>

enum {
    DEFAULT_COMMUNICATORS = 9
};

static double bytes_after(const char *name, const char *text) {
    const char *field = strstr(text, name);
    return field ? strtod(field + strlen(name), NULL) * (double)KIB : 0;
}

static struct footprint measure_footprint(struct worker *worker) {
    static const char path[] = "/proc/self/smaps_rollup";
    const struct options *options = worker->options;
    char text[KIB];
    workers_barrier(worker);
    if (!file_read_start(path, text, sizeof text)) {
        fatal("cannot read %s: %s", path, strerror(errno));
    }
    const int ranks = options->threads * options->ranks_per_thread;
    struct footprint footprint = {.proportional = bytes_after("\nPss:", text) / ranks,
                                  .resident = bytes_after("\nRss:", text) / ranks};
    if (worker->device == &cuda_device) {
        footprint.device = cuda_used_bytes_per_rank(worker->locals, options_rank_count(options));
    }
    workers_barrier(worker);
    return footprint;
}

/* Milliseconds from the first rank's call to the last rank's return. */
static double time_connect(struct library *library) {
    struct worker *worker = library->worker;
    nccl_share_id(library);
    const double began = (double)clock_now();
    nccl_connect(library);
    const double ended = (double)clock_now();
    const double last_end = workers_reduce(worker, ended, SUMMARY_MAX);
    return (last_end - workers_reduce(worker, began, SUMMARY_MIN)) / MILLISECOND;
}

/* Shared memory counts only once it is touched, so every collective runs at every size. */
static size_t exercise(struct library *library) {
    const struct options *options = library->worker->options;
    size_t wrong = 0;
    for (int kind = 0; kind <= KIND_SENDRECV; kind++) {
        struct workload workload = {.kind = kind,
                                    .type = RONDO_FLOAT32,
                                    .op = kind_table[kind].reduces ? OP_SUM : OP_COPY,
                                    .rank_count = options_rank_count(options)};
        for (int size = 0; size < options->size_count && kind != KIND_BARRIER; size++) {
            workload_set_size(&workload, options->sizes[size]);
            wrong += library_check(library, &workload);
        }
    }
    return wrong;
}

/* The library's first communicator lives meanwhile, so that none of its memory is used again. */
static void measure_further(struct library *library, struct setup_row *row) {
    struct worker *worker = library->worker;
    struct library *further = nccl_library_create_like(library);
    const double before = measure_footprint(worker).device;
    time_connect(further);
    row->wrong += exercise(further);
    const double after = measure_footprint(worker).device;
    nccl_disconnect(further);
    nccl_library_destroy(further);
    row->further_device_bytes = workers_reduce(worker, after - before, SUMMARY_MAX);
}

/* Memory is measured on the first communicator, so that what a library sets up once counts too. */
static void measure_first(struct library *library, struct setup_row *row) {
    struct worker *worker = library->worker;
    const struct footprint before = measure_footprint(worker);
    row->first_milliseconds = time_connect(library);
    row->wrong = exercise(library);
    const struct footprint after = measure_footprint(worker);
    measure_further(library, row);
    nccl_disconnect(library);
    row->memory.proportional =
        workers_reduce(worker, after.proportional - before.proportional, SUMMARY_MAX);
    row->memory.resident = workers_reduce(worker, after.resident - before.resident, SUMMARY_MAX);
    row->memory.device = workers_reduce(worker, after.device - before.device, SUMMARY_MAX);
}

static double median_connect_time(struct library *library) {
    const int given = library->worker->options->iterations;
    const int count = given == AUTOMATIC ? DEFAULT_COMMUNICATORS : given;
    double *times = allocate_or_die((size_t)count, sizeof *times);
    for (int i = 0; i < count; i++) {
        times[i] = time_connect(library);
        nccl_disconnect(library);
    }
    const double time = median(times, count);
    free(times);
    return time;
}

size_t measure_setup(struct library *const *libraries, int library_count) {
    struct report report;
    report_begin(&report, libraries, library_count);
    report_setup_headings(&report);
    for (int i = 0; i < library_count; i++) {
        struct setup_row row = {.library = i};
        measure_first(libraries[i], &row);
        row.median_milliseconds = median_connect_time(libraries[i]);
        report_setup_row(&report, &row);
    }
    report_end(&report);
    return report.wrong;
}
