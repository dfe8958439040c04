/* `rondo bench`: starts the processes and threads, and gives each its libraries and its device. */
#include "config/settings.h"
#include "exec/gpu/kernels/kernel_image.h"
#include "gpu/driver.h"
#include "rondo/bench/nccl.h"
#include "rondo/commands.h"
#include "rondo/run/launch.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum {
    DEFAULT_PROCESSES = 2
};

/* Each process has a copy, and only the sync area is shared. */
struct bench {
    struct options options;
    struct sync_area *sync;
    const struct device *device;
    struct nccl_api apis[MAX_LIBRARIES];
    int api_count;
};

struct worker_thread {
    const struct bench *bench;
    int index;
    pthread_t thread;
    size_t wrong;
};

static size_t connect_and_measure(struct library *const *libraries, int count) {
    for (int i = 0; i < count; i++) {
        nccl_share_id(libraries[i]);
        nccl_connect(libraries[i]);
    }
    const size_t wrong = measure_collective(libraries, count);
    for (int i = 0; i < count; i++) {
        nccl_disconnect(libraries[i]);
    }
    return wrong;
}

static void *worker_main(void *argument) {
    struct worker_thread *thread = argument;
    const struct bench *bench = thread->bench;
    const int count = bench->api_count;
    struct worker worker = {.options = &bench->options,
                            .device = bench->device,
                            .sync = bench->sync,
                            .index = thread->index};
    struct library *libraries[MAX_LIBRARIES];
    worker_open(&worker);
    for (int i = 0; i < count; i++) {
        libraries[i] = nccl_library_create(&worker, &bench->apis[i]);
    }
    thread->wrong = bench->options.setup ? measure_setup(libraries, count)
                                         : connect_and_measure(libraries, count);
    for (int i = 0; i < count; i++) {
        nccl_library_destroy(libraries[i]);
    }
    worker_close(&worker);
    return NULL;
}

/* Only the job's processes may ask: CUDA does not work after a fork. */
static const struct device *choose_device(const struct options *options) {
    const bool defaults_to_host = !gpu_kernel_image.architectures;
    if (options->device == DEVICE_HOST || (options->device == AUTOMATIC && defaults_to_host)) {
        return &host_device;
    }
    int gpu_count = 0;
    if (cuda_driver_load(&gpu_count) != RONDO_OK) {
        fatal("%s; --device host needs no GPU", rondo_last_error());
    }
    if (gpu_count == 0 && options->device == DEVICE_CUDA) {
        fatal("--device cuda found no GPU");
    }
    return gpu_count ? &cuda_device : &host_device;
}

static void prepare_process(struct bench *bench) {
    struct options *options = &bench->options;
    bench->device = choose_device(options);
    const bool on_host = bench->device == &host_device;
    if (on_host && options->graph_replays) {
        fatal("-G needs a GPU");
    }
    if (on_host && options->between == BETWEEN_NOTHING) {
        fatal("--between nothing needs a GPU");
    }
    if (on_host) {
        choose_cpus(options);
    }
    if (setenv("RONDO_DEVICE", on_host ? "host" : "auto", 1) != 0) {
        fatal("cannot set RONDO_DEVICE: %s", strerror(errno));
    }
    nccl_api_load(&bench->apis[bench->api_count++], options->library, NULL);
    if (options->peer) {
        nccl_api_load(&bench->apis[bench->api_count++], options->peer, bench->apis);
    }
}

static int process_main(int process, void *context) {
    struct bench *bench = context;
    const int thread_count = bench->options.threads;
    fatal_set_rank(process * thread_count * bench->options.ranks_per_thread);
    fatal_after(bench->options.timeout);
    prepare_process(bench);

    struct worker_thread *threads = allocate_or_die((size_t)thread_count, sizeof *threads);
    for (int i = 0; i < thread_count; i++) {
        threads[i] = (struct worker_thread){.bench = bench, .index = process * thread_count + i};
        const int error =
            i > 0 ? pthread_create(&threads[i].thread, NULL, worker_main, &threads[i]) : 0;
        if (error) {
            fatal("cannot start a thread: %s", strerror(error));
        }
    }
    worker_main(&threads[0]);
    for (int i = 1; i < thread_count; i++) {
        pthread_join(threads[i].thread, NULL);
    }
    /* Only the process that reports may fail the job, or its report could be cut short. */
    const bool failed = process == 0 && threads[0].wrong > 0;
    free(threads);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

int bench_command(int argc, char **argv) {
    static struct bench bench;
    static char drop_in[PATH_MAX];
    struct options *options = &bench.options;
    struct settings settings;
    options_parse(argc, argv, DEFAULT_PROCESSES, options);
    if (settings_load(&settings) != RONDO_OK) {
        return EXIT_FAILURE;
    }
    if (options->device == AUTOMATIC && settings.device == DEVICE_CHOICE_HOST) {
        options->device = DEVICE_HOST;
    }
    if (!options->library) {
        drop_in_require(drop_in);
        options->library = drop_in;
    }
    bench.sync =
        mmap(NULL, sizeof *bench.sync, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (bench.sync == MAP_FAILED) {
        die(EXIT_FAILURE, "cannot map shared memory: %s", strerror(errno));
    }
    const struct job job = {.process_count = options->processes,
                            .noun = "process",
                            .grace_seconds = 2,
                            .main = process_main,
                            .context = &bench};
    return launch(&job);
}
