#include "rondo/bench/worker.h"

#include "socket/local_socket.h"
#include "util/clock.h"
#include "util/util.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SPINS = 1 << 15
};

/* Longer than ranks differ by after the largest rewrite: a sleeper would delay the timed call. */
#define SLEEP_AFTER (200 * MILLISECOND)

/* ---- Failing ---- */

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

/* ---- Starting, pinned and in turn ---- */

/* A core is known by the first of its hardware threads. */
static int core_of(int cpu) {
    char text[96];
    snprintf(text, sizeof text, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    FILE *file = fopen(text, "re");
    if (!file) {
        return cpu;
    }
    const int core = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : cpu;
    fclose(file);
    return core;
}

void choose_cpus(struct options *options) {
    const int wanted = options_worker_count(options);
    cpu_set_t free_cpus;
    if (options->cpu_count || sched_getaffinity(0, sizeof free_cpus, &free_cpus) != 0 ||
        CPU_COUNT(&free_cpus) < wanted) {
        return;
    }
    while (options->cpu_count < wanted) {
        cpu_set_t taken_cores;
        CPU_ZERO(&taken_cores);
        for (int cpu = 0; cpu < CPU_SETSIZE && options->cpu_count < wanted; cpu++) {
            if (!CPU_ISSET(cpu, &free_cpus)) {
                continue;
            }
            const int core = core_of(cpu);
            if (!CPU_ISSET(core, &taken_cores)) {
                CPU_SET(core, &taken_cores);
                CPU_CLR(cpu, &free_cpus);
                options->cpus[options->cpu_count++] = cpu;
            }
        }
    }
}

static void pin_to_cpu(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set) != 0) {
        fatal("cannot run on CPU %d: %s", cpu, strerror(errno));
    }
}

void pin_rank(int rank, int rank_count) {
    struct options options = {.processes = min_int(rank_count, MAX_RANKS), .threads = 1};
    choose_cpus(&options);
    if (rank < options.cpu_count) {
        pin_to_cpu(options.cpus[rank]);
    }
}

static void pin(struct worker *worker) {
    const struct options *options = worker->options;
    if (!options->cpu_count) {
        return;
    }
    const int cpu = options->cpus[worker->index];
    pin_to_cpu(cpu);
    int sharers = 0;
    for (int i = 0; i < options->cpu_count; i++) {
        sharers += options->cpus[i] == cpu;
    }
    worker->has_own_cpu = sharers == 1;
}

static int connect_for_turns(const char *path) {
    struct local_address address = {.local = {.sun_family = AF_UNIX}};
    if (strlen(path) >= sizeof address.local.sun_path) {
        fatal("--turns: the path is too long for a socket");
    }
    memcpy(address.local.sun_path, path, strlen(path));
    const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0 || connect(connection, &address.any, sizeof address.local) != 0) {
        fatal("--turns: cannot connect to %s: %s", path, strerror(errno));
    }
    return connection;
}

void worker_await_turn(const struct worker *worker) {
    const int socket = worker->turn_socket;
    if (socket < 0) {
        return;
    }
    char byte = 0;
    fatal_after(0); /* the others' turns are not ours to limit */
    if (send(socket, &byte, 1, MSG_NOSIGNAL) != 1 || recv(socket, &byte, 1, 0) != 1) {
        fatal("--turns: the program that gives the turns has gone");
    }
}

void worker_open(struct worker *worker) {
    worker->local_count = worker->options->ranks_per_thread;
    const int first_rank = worker->index * worker->local_count;
    fatal_set_rank(first_rank);
    fatal_after(worker->options->timeout);
    pin(worker);
    worker->turn_socket = worker->options->turns ? connect_for_turns(worker->options->turns) : -1;
    worker->locals = allocate_or_die((size_t)worker->local_count, sizeof *worker->locals);
    for (int i = 0; i < worker->local_count; i++) {
        worker->locals[i].rank = first_rank + i;
        if (worker->device->open) {
            worker->device->open(&worker->locals[i]);
        }
    }
}

void worker_close(struct worker *worker) {
    for (int i = 0; i < worker->local_count; i++) {
        worker->device->close(&worker->locals[i]);
    }
    free(worker->locals);
    if (worker->turn_socket >= 0) {
        close(worker->turn_socket);
    }
}

/* ---- Synchronising ---- */

/* An arrival releases what its worker wrote, and the load that sees the last acquires it all. */
static bool all_arrived(const struct worker *worker) {
    return atomic_load_explicit(&worker->sync->arrivals, memory_order_acquire) >=
           worker->arrivals_so_far;
}

void workers_barrier(struct worker *worker) {
    worker->arrivals_so_far += (uint_fast64_t)options_worker_count(worker->options);
    atomic_fetch_add_explicit(&worker->sync->arrivals, 1, memory_order_acq_rel);
    for (int spin = 0; worker->has_own_cpu && spin < SPINS; spin++) {
        if (all_arrived(worker)) {
            return;
        }
    }
    const int64_t began = clock_now();
    while (!all_arrived(worker)) {
        if (worker->while_waiting) {
            worker->while_waiting();
        }
        if (clock_now() - began < SLEEP_AFTER) {
            sched_yield();
        } else {
            clock_sleep(50 * MICROSECOND);
        }
    }
}

double workers_reduce(struct worker *worker, double value, enum summary summary) {
    const int size = options_worker_count(worker->options);
    double *values = worker->sync->values;
    values[worker->index] = value;
    workers_barrier(worker);
    double result = values[0];
    for (int i = 1; i < size && summary != SUMMARY_FIRST; i++) {
        if (summary == SUMMARY_MIN) {
            result = fmin(result, values[i]);
        } else if (summary == SUMMARY_MAX) {
            result = fmax(result, values[i]);
        } else {
            result += values[i];
        }
    }
    workers_barrier(worker);
    return summary == SUMMARY_MEAN ? result / size : result;
}

void workers_broadcast(struct worker *worker, void *message, size_t bytes) {
    if (worker->index == 0) {
        memcpy(worker->sync->message, message, bytes);
    }
    workers_barrier(worker);
    memcpy(message, worker->sync->message, bytes);
    workers_barrier(worker);
}

static int compare_doubles(const void *left, const void *right) {
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
