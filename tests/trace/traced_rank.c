/*
 * usage: traced_rank ID_FILE ACTION...
 *
 * One rank, as RANK and WORLD_SIZE say. An action is NAME or NAME:ARGUMENT. With "R@" before it,
 * only rank R takes it. An error ends the process at once, with no chance to clean up.
 */
#include "rondo.h"
#include "support/clock.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    MOST_ELEMENTS = 8 << 20,
    MOST_REQUESTS = 64,
    TAG = 77,
    LIFETIME_SECONDS = 120,
    EXIT_ON_ERROR = 3,
    EXIT_ON_SIGNAL = 4
};

static const char *id_path;
static int rank;
static int size;
static rondo_comm *comm;
static rondo_comm *parent;
static rondo_request *requests[MOST_REQUESTS];
static int request_count;
static float input[MOST_ELEMENTS];
static float output[MOST_ELEMENTS];
static float received[MOST_ELEMENTS]; /* in a group, a receive runs beside the collectives */

static size_t number(const char *text) {
    return text ? strtoull(text, NULL, 10) : 0;
}

static void require(rondo_status status) {
    if (status != RONDO_OK) {
        fprintf(stderr, "failed: %s\n", rondo_last_error());
        _exit(EXIT_ON_ERROR);
    }
}

static void share_id(rondo_unique_id *id) {
    if (rank == 0) {
        require(rondo_unique_id_create(id));
    }
    for (size_t moved = 0; moved == 0; usleep(1000)) {
        FILE *file = fopen(id_path, rank == 0 ? "w" : "r");
        if (file) {
            moved = rank == 0 ? fwrite(id, sizeof *id, 1, file) : fread(id, sizeof *id, 1, file);
            fclose(file);
        }
    }
}

static void join(const char *name) {
    rondo_unique_id id;
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = name;
    share_id(&id);
    require(rondo_comm_create(&comm, &id, rank, size, RONDO_DEVICE_HOST, &config));
}

static void all_reduce(size_t count) {
    require(rondo_all_reduce(comm, input, output, count, RONDO_FLOAT32, RONDO_SUM, NULL));
}

static void submit_key(const char *name) {
    const size_t count = 100;
    const size_t offset = (size_t)request_count * count;
    rondo_keyed *keyed;
    require(rondo_comm_keyed(comm, &keyed));
    require(rondo_keyed_all_reduce(keyed, &(rondo_key)RONDO_KEY_INIT(name), input + offset,
                                   output + offset, count, RONDO_FLOAT32, RONDO_SUM, NULL,
                                   &requests[request_count++]));
}

static void *run_thread(void *own_comm) {
    int own_rank;
    char name[16];
    require(rondo_comm_rank(own_comm, &own_rank));
    snprintf(name, sizeof name, "worker-%d", own_rank);
    pthread_setname_np(pthread_self(), name);
    require(rondo_trace_range_begin(name));
    require(rondo_barrier(own_comm, NULL));
    require(rondo_trace_range_end());
    return NULL;
}

static void run_two_threads(void) {
    rondo_comm *comms[2];
    pthread_t threads[2];
    require(rondo_comm_create_all(comms, 2, (int[]){RONDO_DEVICE_HOST, RONDO_DEVICE_HOST}));
    for (int i = 0; i < 2; i++) {
        pthread_create(&threads[i], NULL, run_thread, comms[i]);
    }
    for (int i = 0; i < 2; i++) {
        pthread_join(threads[i], NULL);
        require(rondo_comm_destroy(comms[i]));
    }
}

static void mark_in_child(void) {
    if (fork() == 0) {
        require(rondo_trace_range_begin("child"));
        exit(EXIT_SUCCESS);
    }
    wait(NULL);
}

static void exit_on_signal(int number) {
    (void)number;
    _exit(EXIT_ON_SIGNAL);
}

/* Kept until the end, since printing would delay what follows. */
static char notes[1 << 16];

static void note(const char *name, long long value) {
    snprintf(notes + strlen(notes), sizeof notes - strlen(notes), "%s %lld\n", name, value);
}

#define IS(word) (strcmp(name, word) == 0)

static int communicate(const char *name, const char *argument) {
    const size_t count = number(argument);
    const int next_rank = rank + 1 < size ? rank + 1 : 0;
    const int previous_rank = rank > 0 ? rank - 1 : size - 1;
    if (IS("all_reduce")) {
        all_reduce(count);
    } else if (IS("many")) {
        for (size_t i = 0; i < count; i++) {
            all_reduce(2);
        }
    } else if (IS("all_gather")) {
        require(rondo_all_gather(comm, input, output, count, RONDO_BFLOAT16, NULL));
    } else if (IS("broadcast")) {
        require(rondo_broadcast(comm, input, output, count, RONDO_INT8, size - 1, NULL));
    } else if (IS("barrier")) {
        require(rondo_barrier(comm, NULL));
    } else if (IS("send")) {
        require(rondo_send(comm, input, count, RONDO_INT32, next_rank, NULL));
    } else if (IS("recv")) {
        require(rondo_recv(comm, received, count, RONDO_INT32, previous_rank, NULL));
    } else if (IS("send_tagged")) {
        require(rondo_send_tagged(comm, input, count, RONDO_INT32, next_rank, TAG));
    } else if (IS("recv_tagged") || IS("recv_any")) {
        const int peer = IS("recv_any") ? RONDO_ANY_RANK : previous_rank;
        require(rondo_recv_tagged(comm, received, count, RONDO_INT32, peer, TAG, NULL));
    } else if (IS("key")) {
        submit_key(argument);
    } else if (IS("group")) {
        require(rondo_group_start());
    } else if (IS("run")) {
        require(rondo_group_end());
    } else if (IS("submit")) {
        require(rondo_group_end_async(&requests[request_count++]));
    } else if (IS("wait")) {
        while (request_count > 0) {
            require(rondo_request_wait(requests[--request_count], RONDO_NO_TIMEOUT, 0));
            rondo_request_free(requests[request_count]);
        }
    } else {
        return 0;
    }
    return 1;
}

static int use_library(const char *name, const char *argument) {
    if (IS("join")) {
        join(argument);
    } else if (IS("reverse")) {
        parent = comm;
        require(rondo_comm_split(parent, 0, -rank, &comm, NULL));
    } else if (IS("destroy")) {
        require(rondo_comm_destroy(comm));
        comm = parent;
    } else if (IS("start")) {
        require(rondo_trace_start(argument));
    } else if (IS("stop")) {
        require(rondo_trace_stop());
    } else if (IS("step")) {
        require(argument ? rondo_trace_step_begin(number(argument)) : rondo_trace_step_end());
    } else if (IS("begin")) {
        require(rondo_trace_range_begin(argument));
    } else if (IS("end")) {
        require(rondo_trace_range_end());
    } else if (IS("threads")) {
        run_two_threads();
    } else {
        return 0;
    }
    return 1;
}

static int use_system(const char *name, const char *argument) {
    if (IS("sleep")) {
        usleep((useconds_t)number(argument) * 1000);
    } else if (IS("test_clock")) {
        setpgid(0, 0);
        test_clock_start();
    } else if (IS("time")) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        note("time", now.tv_sec * 1000000000LL + now.tv_nsec);
    } else if (IS("memory")) {
        struct rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        note("memory", usage.ru_maxrss * 1024LL);
    } else if (IS("fork")) {
        mark_in_child();
    } else if (IS("pid")) {
        printf("pid %d\n", getpid()); /* a note would come only at the end */
    } else if (IS("ready")) {
        puts("ready");
        fflush(stdout);
    } else if (IS("input")) {
        getchar();
    } else if (IS("block")) {
        sigset_t signals;
        sigfillset(&signals);
        sigdelset(&signals, SIGALRM);
        pthread_sigmask(SIG_BLOCK, &signals, NULL);
    } else if (IS("handle")) {
        signal(SIGBUS, exit_on_signal);
    } else if (IS("fault")) {
        *(volatile char *)mmap(NULL, 1, PROT_WRITE, MAP_SHARED, memfd_create("empty", 0), 0) = 1;
    } else if (IS("hang")) {
        pause();
    } else if (IS("kill")) {
        raise(SIGKILL);
    } else if (IS("vanish")) {
        _exit(EXIT_SUCCESS);
    } else {
        return 0;
    }
    return 1;
}

int main(int argc, char **argv) {
    alarm(LIFETIME_SECONDS);
    id_path = argv[1];
    rank = (int)number(getenv("RANK"));
    size = (int)number(getenv("WORLD_SIZE"));
    for (int i = 2; i < argc; i++) {
        char *name = argv[i];
        if (name[1] == '@' && name[0] - '0' != rank) {
            continue;
        }
        name += name[1] == '@' ? 2 : 0;
        char *argument = strchr(name, ':');
        if (argument) {
            *argument++ = '\0';
        }
        if (!communicate(name, argument) && !use_library(name, argument) &&
            !use_system(name, argument)) {
            fprintf(stderr, "there is no action '%s'\n", name);
            return 2;
        }
    }
    fputs(notes, stdout);
    return EXIT_SUCCESS;
}
