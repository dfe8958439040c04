#include "rondo/bench/fatal.h"

#include "rondo/arguments.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static _Thread_local int thread_rank;

void fatal_set_rank(int rank) {
    thread_rank = rank;
}

void fatal(const char *format, ...) {
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    complain("rank %d: %s", thread_rank, text);
    /* Exit handlers could wait for threads and streams that will never finish. */
    _exit(EXIT_FAILURE);
}

static void time_out(int signal_number) {
    static const char text[] = "rondo: no progress within the time limit, which -T sets\n";
    const ssize_t written = write(STDERR_FILENO, text, sizeof text - 1);
    (void)written;
    (void)signal_number;
    _exit(EXIT_FAILURE);
}

void fatal_after(int seconds) {
    const struct sigaction action = {.sa_handler = time_out};
    sigaction(SIGALRM, &action, NULL);
    alarm((unsigned)seconds);
}

void *allocate_or_die(size_t count, size_t bytes) {
    void *memory = calloc(count, bytes);
    if (!memory) {
        fatal("out of memory");
    }
    return memory;
}
