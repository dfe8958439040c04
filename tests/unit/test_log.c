#include "config/settings.h"
#include "support/capture.h"
#include "support/harness.h"
#include "util/log.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static const char banner[] = "served by Rondo";

struct output {
    const char *out;
    const char *err;
};

static void configure(void) {
    struct settings settings;
    CHECK_EQUAL(settings_load(&settings), RONDO_OK);
}

static void log_each_level(void) {
    configure();
    log_error("<error>");
    log_warn("<warn>");
    configure();
    log_info("<info>");
    log_trace("<trace>");
}

static struct output output_of(void (*function)(void)) {
    const struct capture out = capture_begin(STDOUT_FILENO);
    const struct capture err = capture_begin(STDERR_FILENO);
    function();
    return (struct output){.out = capture_end(out), .err = capture_end(err)};
}

static void check_levels(const char *text, enum log_level highest) {
    static const char *const messages[] = {"<error>\n", "<warn>\n", "<info>\n", "<trace>\n"};
    for (int level = LOG_ERROR; level <= LOG_TRACE; level++) {
        CHECK_THAT(occurrences(text, messages[level]) == (level <= (int)highest),
                   "up to level %d, the log is:\n%s", highest, text);
    }
}

static void by_default_warnings_go_to_stderr(void) {
    setenv("NCCL_DEBUG", "", 1);
    const struct output output = output_of(log_each_level);
    check_levels(output.err, LOG_WARN);
    CHECK_CONTAINS(output.err, "Rondo warning [");
    CHECK_EQUAL(occurrences(output.err, "\n"), 2);
    CHECK_EQUAL(strlen(output.out), 0);
}

static void each_outlet_has_its_own_level(void) {
    static const char *const rondo_levels[] = {"error", "warn", "info", "trace"};
    static const char *const nccl_levels[] = {"VERSION", "WARN", "INFO", "TRACE"};
    for (int rondo = LOG_ERROR; rondo <= LOG_TRACE; rondo++) {
        for (int nccl = LOG_ERROR; nccl <= LOG_TRACE; nccl++) {
            setenv("RONDO_LOG", rondo_levels[rondo], 1);
            setenv("NCCL_DEBUG", nccl_levels[nccl], 1);
            const struct output output = output_of(log_each_level);
            check_levels(output.err, rondo);
            check_levels(output.out, nccl);
            CHECK_CONTAINS(output.out, " NCCL WARN <error>");
        }
    }
}

static void the_banner_comes_once(void) {
    setenv("NCCL_DEBUG", "version", 1);
    const struct output output = output_of(log_each_level);
    CHECK_EQUAL(occurrences(output.out, banner), 1);
    CHECK_EQUAL(occurrences(output.err, banner), 0);
}

static void log_with_stdout_joined_to_stderr(void) {
    dup2(STDERR_FILENO, STDOUT_FILENO);
    log_each_level();
}

static void joined_outlets_show_a_line_once(void) {
    setenv("RONDO_LOG", "info", 1);
    setenv("NCCL_DEBUG", "TRACE", 1);
    const char *text = output_of(log_with_stdout_joined_to_stderr).err;
    check_levels(text, LOG_TRACE);
    CHECK_EQUAL(occurrences(text, banner), 1);
}

static void log_after_other_output(void) {
    fputs("earlier output\n", stderr);
    log_each_level();
}

static void stderr_as_the_file_is_not_emptied(void) {
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", "/dev/stderr", 1);
    const char *text = output_of(log_after_other_output).err;
    check_levels(text, LOG_INFO);
    CHECK_CONTAINS(text, "earlier output");
}

static void the_file_is_named_for_host_and_process(void) {
    char folder[] = "/tmp/rondo-test-XXXXXX";
    char host[256] = "";
    char path[512];
    CHECK(mkdtemp(folder) && chdir(folder) == 0 && gethostname(host, sizeof host - 1) == 0);
    snprintf(path, sizeof path, "%.*s.%d.%%p", (int)strcspn(host, "."), host, getpid());
    FILE *stale = fopen(path, "w");
    CHECK(stale && fputs("<error>\n", stale) >= 0 && fclose(stale) == 0);

    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", "%h.%p.%%p", 1);
    const struct output output = output_of(log_each_level);
    const char *text = text_of_file(path);
    setenv("NCCL_DEBUG_FILE", "other", 1);
    output_of(log_each_level);
    const char *other = text_of_file("other");
    CHECK(unlink(path) == 0 && unlink("other") == 0 && rmdir(folder) == 0);

    check_levels(text, LOG_INFO);
    check_levels(other, LOG_INFO);
    check_levels(output.err, LOG_WARN);
    CHECK_EQUAL(strlen(output.out), 0);
}

static void a_bad_file_falls_back_to_stdout(void) {
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", "no/such/folder", 1);
    const struct output output = output_of(log_each_level);
    check_levels(output.out, LOG_INFO);
    CHECK_EQUAL(occurrences(output.err, "NCCL_DEBUG_FILE=no/such/folder: No such file"), 1);
}

static void log_to_a_closed_pipe(void) {
    const int original = dup(STDERR_FILENO);
    int ends[2];
    CHECK(original >= 0 && pipe(ends) == 0);
    close(ends[0]);
    dup2(ends[1], STDERR_FILENO);
    errno = EDOM;
    log_error("nobody reads this");
    const int errno_after = errno;
    dup2(original, STDERR_FILENO);
    CHECK_EQUAL(errno_after, EDOM);
}

static void a_closed_pipe_raises_no_signal(void) {
    signal(SIGPIPE, SIG_DFL);
    log_to_a_closed_pipe();
    sigset_t signals;
    pthread_sigmask(SIG_BLOCK, NULL, &signals);
    CHECK(!sigismember(&signals, SIGPIPE));

    /* One that the program had pending stays so. */
    sigaddset(&signals, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    raise(SIGPIPE);
    log_to_a_closed_pipe();
    sigpending(&signals);
    CHECK(sigismember(&signals, SIGPIPE));
}

static void log_at_the_file_size_limit(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, limit.rlim_max});
    log_error("no room for this");
    setrlimit(RLIMIT_FSIZE, &limit);
}

static void a_full_file_raises_no_signal(void) {
    signal(SIGXFSZ, SIG_DFL);
    CHECK_EQUAL(strlen(output_of(log_at_the_file_size_limit).err), 0);
}

static void arguments_are_not_evaluated_when_off(void) {
    int evaluations = 0;
    log_trace("%d", ++evaluations);
    CHECK_EQUAL(evaluations, 0);
}

enum {
    THREADS = 8,
    LINES = 100
};

static void *log_lines(void *unused) {
    for (int i = 0; i < LINES; i++) {
        configure();
        log_warn("<%9000d", i);
        log_once(LOG_WARN, "said once");
    }
    return unused;
}

static void log_from_threads(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        CHECK(pthread_create(&threads[i], NULL, log_lines, NULL) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
}

static void long_lines_from_many_threads_stay_whole(void) {
    const char *text = output_of(log_from_threads).err;
    CHECK_EQUAL(occurrences(text, "said once\n"), 1);
    CHECK_EQUAL(occurrences(text, "]: < "), THREADS * LINES);
    CHECK_EQUAL(occurrences(text, "\nRondo warning"), THREADS * LINES);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(by_default_warnings_go_to_stderr),
        CASE(each_outlet_has_its_own_level),
        CASE(the_banner_comes_once),
        CASE(joined_outlets_show_a_line_once),
        CASE(stderr_as_the_file_is_not_emptied),
        CASE(the_file_is_named_for_host_and_process),
        CASE(a_bad_file_falls_back_to_stdout),
        CASE(a_closed_pipe_raises_no_signal),
        CASE(a_full_file_raises_no_signal),
        CASE(arguments_are_not_evaluated_when_off),
        CASE(long_lines_from_many_threads_stay_whole),
    };
    clearenv();
    setenv("NCCL_DEBUG_FILE", "", 1); /* outranks /etc/nccl.conf */
    return RUN_CASES(cases, argc, argv);
}
