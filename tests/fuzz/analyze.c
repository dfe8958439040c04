/* The fuzz driver of `rondo analyze`, for libFuzzer and for unit/test_analyze_fuzz.c. */
#include "fuzz/analyze.h"

#include "rondo/analyze/report/report.h"

#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : refuse(#condition))

size_t fuzz_accepted;

static _Noreturn void refuse(const char *condition) {
    fprintf(stderr, "it does not hold that %s\n", condition);
    abort();
}

static void check_figures(const struct figures *figures) {
    REQUIRE(figures->overlap >= 0 && figures->others >= 0);
    REQUIRE(figures->overlap <= figures->communication && figures->overlap <= figures->computation);
    REQUIRE(figures->communication - figures->overlap + figures->computation + figures->others ==
            figures->step);
}

static void check_reports(struct analysis *analysis) {
    static report_writer *const writers[] = {write_table, write_csv, write_html, write_merged};
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(step, &rank->steps) {
            check_figures(&step->figures);
            REQUIRE(step->figures.step <= rank->all.step);
        }
        check_figures(&rank->all);
        REQUIRE(rank->waiting >= 0 && rank->transferring >= 0 && rank->delay >= 0);
    }
    FILE *sink = fopen("/dev/null", "we");
    REQUIRE(sink);
    for (size_t i = 0; i < sizeof writers / sizeof *writers; i++) {
        writers[i](sink, analysis);
    }
    fclose(sink);
    REQUIRE(analysis->errors.count == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    const int file = memfd_create("trace", MFD_CLOEXEC);
    REQUIRE(file >= 0 && write(file, bytes, count) == (ssize_t)count);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    struct analysis analysis = {0};
    analysis_add_path(&analysis, path);
    if (analysis_run(&analysis, &(struct patterns){0}, true)) {
        fuzz_accepted++;
        check_reports(&analysis);
    }
    analysis_free(&analysis);
    close(file);
    return 0;
}
