#include "trace/tracer.h"

#include "trace/files.h"
#include "trace/nvtx.h"
#include "trace/recorder.h"
#include "util/doorbell.h"
#include "util/log.h"
#include "util/status.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* These are under the lock. The ring holds a copy of the catalog. */
static struct ring_catalog catalog;
static struct tracer {
    TAILQ_HEAD(, traced_comm) comms;
    char folder[PATH_MAX];
    uint64_t written_events; /* recorded by the time that the files were last complete */
    int clock_comm_size;
    int profiled_comms;
    bool has_warned;
    bool watches_exit;
    bool is_exiting;
    bool has_writer;
    bool ignores_settings; /* once any trace has begun, or the program has taken charge */
} tracer = {.comms = TAILQ_HEAD_INITIALIZER(tracer.comms)};

/* The writer thread refreshes communicators, and writes files on request. */
static struct doorbell writer_doorbell;
static atomic_uint writes_asked;
static atomic_uint writes_done;

static bool is_recording(void) {
    return trace_has_sink(SINK_RING);
}

static void warn_once(void) {
    if (!tracer.has_warned) {
        log_warn("cannot write the trace in %s: %s; the job goes on", tracer.folder,
                 strerror(errno));
    }
    tracer.has_warned = true;
}

static void publish_catalog(void) {
    if (is_recording()) {
        unblock_bus_errors();
        recorder.ring->catalog = catalog;
        recorder.changed_blocks[0] = true;
    }
}

/* The largest communicator, and the oldest of those, sets the clock. */
static void refresh_comms(void) {
    unblock_bus_errors();
    struct traced_comm *comm;
    TAILQ_FOREACH(comm, &tracer.comms, in_trace) {
        if (comm->profiled && tracer.is_exiting) {
            continue;
        }
        const int64_t host_offset = comm->refresh(comm->owner);
        if (comm->size >= tracer.clock_comm_size) {
            catalog.host_offset = host_offset;
            tracer.clock_comm_size = comm->size;
        }
    }
    catalog.wall_offset = clock_wall_offset();
    catalog.alive_at = clock_now();
    recorder.ring->catalog.alive_at = catalog.alive_at;
    recorder.ring->catalog.wall_offset = catalog.wall_offset;
    recorder.ring->catalog.host_offset = catalog.host_offset;
}

static void update_ring_file(void) {
    if (!storage_update_file()) {
        warn_once();
        storage_close_file(true);
        publish_catalog();
    }
}

static bool write_files(bool is_complete) {
    refresh_comms();
    update_ring_file();
    const bool is_written = files_write(tracer.folder, recorder.ring, is_complete, NULL);
    if (!is_written) {
        warn_once();
    }
    return is_written;
}

static void write_as_asked(void) {
    const unsigned asked = atomic_load(&writes_asked);
    if (asked != atomic_load(&writes_done)) {
        write_files(false);
        atomic_store(&writes_done, asked);
    }
    refresh_comms();
    update_ring_file();
}

/* Returns whether there are any. */
static bool refresh_profiled_gpus(void) {
    bool has_any = false;
    struct traced_comm *comm;
    TAILQ_FOREACH(comm, &tracer.comms, in_trace) {
        if (comm->profiled && comm->is_on_device && !tracer.is_exiting) {
            comm->refresh(comm->owner);
            has_any = true;
        }
    }
    return has_any;
}

static void *writer_main(void *unused) {
    int64_t write_at = 0;
    for (bool is_needed = true; is_needed;) {
        doorbell_arm(&writer_doorbell);
        pthread_mutex_lock(&lock);
        const bool polls = refresh_profiled_gpus();
        const bool writes = is_recording() && (!TAILQ_EMPTY(&tracer.comms) || storage_has_file());
        const bool is_asked = atomic_load(&writes_asked) != atomic_load(&writes_done);
        if (writes && (!polls || is_asked || clock_now() >= write_at)) {
            write_as_asked();
            write_at = clock_now() + TRACE_WRITER_PERIOD;
        }
        tracer.has_writer = is_needed = polls || writes;
        pthread_mutex_unlock(&lock);
        if (is_needed) {
            doorbell_sleep(&writer_doorbell, polls ? PROFILER_POLL_PERIOD : TRACE_WRITER_PERIOD);
        }
    }
    return unused;
}

static void start_writer(void) {
    pthread_t writer;
    if (!tracer.has_writer && thread_start(&writer, "rondo-trace", writer_main, NULL) == RONDO_OK) {
        pthread_detach(writer);
        tracer.has_writer = true;
    }
}

static unsigned ask_writer_to_write(void) {
    const unsigned request = atomic_fetch_add(&writes_asked, 1) + 1;
    doorbell_wake(&writer_doorbell);
    return request;
}

/* Readies the trace for a kill, a hang or an error. */
static void keep_ring_in_file(void) {
    unblock_bus_errors();
    char path[PATH_MAX];
    if (!storage_has_file() && !tracer.has_warned &&
        !(files_name_ring(tracer.folder, &catalog, path) && storage_open_file(path))) {
        warn_once();
    }
    start_writer();
}

/* If the files cannot be written, the ring's file stays, to be recovered when they can. */
static void write_and_close_ring_file(void) {
    unblock_bus_errors();
    tracer.written_events = ring_count_events(recorder.ring);
    const bool is_written = write_files(true);
    storage_close_file(is_written);
    atomic_store(&writes_done, atomic_load(&writes_asked));
}

static void begin_trace(const char *folder, const char *file_prefix, int megabytes) {
    tracer.ignores_settings = true;
    tracer.has_warned = false;
    if (!files_make_folder(folder, tracer.folder)) {
        warn_once();
    }
    if (!storage_reset((size_t)megabytes * MIB)) {
        warn_once();
        return;
    }
    trace_calibrate_clock();
    catalog.began_at = clock_now();
    catalog.wall_offset = clock_wall_offset();
    catalog.pid = getpid();
    gethostname(catalog.host, sizeof catalog.host - 1);
    snprintf(catalog.file_prefix, sizeof catalog.file_prefix, "%s", file_prefix);
    files_choose_number(tracer.folder, &catalog);
    recorder.ring->catalog = catalog;
    recorder.began_at = catalog.began_at;
    atomic_fetch_add(&recorder.generation, 1);
    keep_ring_in_file();
    atomic_fetch_or(&trace_sinks, SINK_RING);
}

static void end_trace(void) {
    if (is_recording()) {
        write_and_close_ring_file();
        atomic_fetch_and(&trace_sinks, ~(unsigned)SINK_RING);
        storage_reset(0);
    }
}

/* NCCL_PROXY_PROFILE names one file for all ranks. Its stem becomes the start of theirs. */
static void begin_as_set(const struct settings *settings) {
    if (settings->trace[0]) {
        begin_trace(settings->trace, "", settings->trace_megabytes);
    } else if (settings->proxy_profile[0]) {
        char folder[PATH_MAX];
        char prefix[sizeof catalog.file_prefix];
        files_split_path(settings->proxy_profile, folder, prefix, sizeof prefix);
        begin_trace(folder, prefix, settings->trace_megabytes);
    }
}

/* The wait has a limit because exit may be called from a signal handler, with the lock held. */
static bool lock_at_exit(void) {
    const struct timespec limit = {.tv_sec = time(NULL) + TRACE_LOCK_AT_EXIT_LIMIT / SECOND};
    return pthread_mutex_timedlock(&lock, &limit) == 0;
}

/* It is registered after the plugin's own destructors, and so runs before them. */
static void stop_polling_at_exit(void) {
    if (lock_at_exit()) {
        refresh_profiled_gpus();
        tracer.is_exiting = true;
        pthread_mutex_unlock(&lock);
    }
}

static void add_profiled(const struct traced_comm *comm) {
    tracer.profiled_comms++;
    trace_calibrate_clock();
    atomic_fetch_or(&trace_sinks, SINK_PLUGIN);
    if (comm->is_on_device) {
        tracer.watches_exit = tracer.watches_exit || atexit(stop_polling_at_exit) == 0;
        start_writer();
    }
}

static void remove_profiled(const struct traced_comm *comm) {
    comm->refresh(comm->owner);
    if (--tracer.profiled_comms == 0) {
        atomic_fetch_and(&trace_sinks, ~(unsigned)SINK_PLUGIN);
    }
}

void trace_name_algorithm(int algorithm, const char *name) {
    pthread_mutex_lock(&lock);
    snprintf(catalog.algorithms[algorithm], sizeof catalog.algorithms[algorithm], "%s", name);
    pthread_mutex_unlock(&lock);
}

void trace_join(struct traced_comm *comm, const struct ring_comm *description,
                const struct traced_comm *parent, const struct settings *settings) {
    pthread_mutex_lock(&lock);
    nvtx_look_for_profiler();
    comm->index = catalog_add(&catalog, description, parent ? parent->index : NO_COMM);
    comm->size = description->size;
    comm->has_joined = true;
    TAILQ_INSERT_HEAD(&tracer.comms, comm, in_trace);
    if (comm->profiled) {
        add_profiled(comm);
    }
    if (is_recording()) {
        publish_catalog();
        keep_ring_in_file();
    } else if (!tracer.ignores_settings) {
        begin_as_set(settings);
    }
    pthread_mutex_unlock(&lock);
}

static void leave(struct traced_comm *comm) {
    pthread_mutex_lock(&lock);
    if (comm->profiled) {
        remove_profiled(comm);
    }
    if (is_recording()) {
        refresh_comms();
    }
    TAILQ_REMOVE(&tracer.comms, comm, in_trace);
    if (comm->index != NO_COMM) {
        catalog.comms[comm->index].left_at = clock_now();
    }
    publish_catalog();
    if (is_recording() && !TAILQ_EMPTY(&tracer.comms)) {
        ask_writer_to_write();
    } else if (is_recording()) {
        write_and_close_ring_file(); /* the process may now end in any way */
    }
    pthread_mutex_unlock(&lock);
}

void trace_leave(struct traced_comm *comm) {
    if (comm->has_joined) {
        leave(comm);
    }
    if (comm->profiled) {
        profiler_close(comm->profiled);
        comm->profiled = NULL;
    }
}

void trace_failure(const struct traced_comm *comm, const char *text, bool write) {
    if (!comm->has_joined || !is_recording()) {
        return;
    }
    const int64_t now = clock_now();
    trace_add(&(struct event){.type = EVENT_ERROR, .start = now, .end = now, .comm = comm->index},
              text);
    if (!write) {
        return;
    }
    /* One thread may report many failures in a row, so those of one second share the time. */
    static _Atomic int64_t first_failure;
    if (now - atomic_load(&first_failure) > FAULT_IS_REPORTED_WITHIN) {
        atomic_store(&first_failure, now);
    }
    const int64_t give_up_at = atomic_load(&first_failure) + TRACE_WRITE_ON_FAILURE_LIMIT;
    const unsigned request = ask_writer_to_write();
    while ((int)(atomic_load(&writes_done) - request) < 0 && clock_now() < give_up_at) {
        clock_sleep(POLL_PERIOD);
    }
}

rondo_status rondo_trace_start(const char *folder) {
    if (!folder || !*folder) {
        return fail(RONDO_ERROR_ARGUMENT, "trace_start: folder is %s", folder ? "empty" : "NULL");
    }
    struct settings settings;
    RETURN_IF_FAILED(settings_load(&settings));
    pthread_mutex_lock(&lock);
    end_trace();
    begin_trace(folder, "", settings.trace_megabytes);
    pthread_mutex_unlock(&lock);
    return RONDO_OK;
}

rondo_status rondo_trace_stop(void) {
    pthread_mutex_lock(&lock);
    tracer.ignores_settings = true;
    end_trace();
    pthread_mutex_unlock(&lock);
    return RONDO_OK;
}

__attribute__((destructor)) static void write_at_exit(void) {
    if (is_recording() && lock_at_exit()) {
        if (!TAILQ_EMPTY(&tracer.comms) || storage_has_file() ||
            ring_count_events(recorder.ring) != tracer.written_events) {
            write_and_close_ring_file();
        }
        atomic_fetch_and(&trace_sinks, ~(unsigned)SINK_RING);
        pthread_mutex_unlock(&lock);
    }
}

/* The child shares its parent's ring, and must neither write to it nor turn it into files. */
static void forget_parent(void) {
    pthread_mutex_init(&lock, NULL);
    atomic_store(&trace_sinks, 0);
    atomic_fetch_add(&recorder.generation, 1);
    if (recorder.ring) {
        storage_reset(0);
        storage_close_file(false);
    }
    if (catalog.comm_count > 0) {
        memset(&catalog, 0, sizeof catalog);
    }
    tracer = (struct tracer){.comms = TAILQ_HEAD_INITIALIZER(tracer.comms)};
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_parent);
}
