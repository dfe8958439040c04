/* The fuzz driver of `rondo analyze`, for libFuzzer and for unit/test_analyze_fuzz.c. */
#include "fuzz/analyze.h"

#include "rondo/analyze/report/report.h"

#include <limits.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : refuse(#condition))

enum {
    MOST_FILES = 6
};

size_t fuzz_accepted;
size_t fuzz_hangs;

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
    static report_writer *const writers[] = {write_table, write_json,   write_csv,
                                             write_html,  write_merged, write_summary};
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
    /* Dumps of the Flight Recorder make no ranks. */
    const size_t count = analysis->ranks.count > 0 ? sizeof writers / sizeof *writers : 2;
    for (size_t i = 0; i < count; i++) {
        writers[i](sink, analysis);
    }
    struct comparison comparison = {.before = analysis, .after = analysis};
    comparison_run(&comparison);
    FOR_EACH(change, &comparison.changes) {
        REQUIRE(!is_significant(change));
    }
    write_comparison_table(sink, &comparison);
    comparison_free(&comparison);
    fclose(sink);
    REQUIRE(analysis->errors.count == 0);
}

/* The rank of a dump is in its file's name. */
static void path_of(char *path, const char *folder, int file) {
    snprintf(path, PATH_MAX, "%s/trace_%d", folder, file);
}

/* Returns how many it has written. */
static int write_files(const char *folder, const uint8_t *bytes, size_t count) {
    const uint8_t *end = bytes + count;
    for (int files = 1;; files++) {
        const uint8_t *next =
            files < MOST_FILES && count > 0
                ? memmem(bytes, (size_t)(end - bytes), FUZZ_NEXT_FILE, strlen(FUZZ_NEXT_FILE))
                : NULL;
        const size_t length = (size_t)((next ? next : end) - bytes);
        char path[PATH_MAX];
        path_of(path, folder, files - 1);
        FILE *file = fopen(path, "we");
        REQUIRE(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
        if (!next) {
            return files;
        }
        bytes = next + strlen(FUZZ_NEXT_FILE);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    char folder[] = "/dev/shm/fuzz-analyze-XXXXXX";
    REQUIRE(mkdtemp(folder));
    const int files = write_files(folder, bytes, count);
    struct analysis analysis = {0};
    analysis_add_path(&analysis, folder);
    if (analysis_run(&analysis, &(struct request){.keeps_spans = true})) {
        fuzz_accepted++;
        fuzz_hangs += analysis.hangs.count > 0;
        check_reports(&analysis);
    }
    analysis_free(&analysis);
    for (int file = 0; file < files; file++) {
        char path[PATH_MAX];
        path_of(path, folder, file);
        unlink(path);
    }
    rmdir(folder);
    return 0;
}
