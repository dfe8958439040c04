#include "rondo/check/machine.h"

#include "comm/comm.h"
#include "exec/gpu/state.h"
#include "rondo/commands.h"
#include "util/system.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

static void name_host(const struct settings *settings, struct location *location) {
    if (settings->host_id[0]) {
        snprintf(location->host, sizeof location->host, "%.*s", NAME_BYTES - 1, settings->host_id);
    } else {
        gethostname(location->host, sizeof location->host - 1);
    }
}

rondo_status machine_read_launcher(struct reply *reply) {
    struct settings settings;
    struct unique_id id;
    RETURN_IF_FAILED(settings_load(&settings));
    name_host(&settings, &reply->location);
    reply->location.device = RONDO_DEVICE_HOST;
    return launcher_read(&settings, &reply->rank, &reply->rank_count, &id);
}

static void print_system(void) {
    struct utsname system;
    char driver[NAME_BYTES];
    if (uname(&system) == 0) {
        printf("System: %s %s\n", system.sysname, system.release);
    }
    if (file_read_start("/sys/module/nvidia/version", driver, sizeof driver)) {
        printf("NVIDIA driver: %.*s\n", (int)strcspn(driver, "\n"), driver);
    }
}

rondo_status machine_print(int *gpu_count) {
    char name[] = "info";
    char *words[] = {name, NULL};
    setvbuf(stdout, NULL, _IOLBF, 0); /* so that a hang leaves the lines before it */
    print_system();
    optind = 0;
    const int status = info_command(1, words);
    fflush(stdout);
    if (status != EXIT_SUCCESS) {
        return fail(RONDO_ERROR_ARGUMENT, "this machine cannot do what the settings ask");
    }
    return rondo_gpu_count(gpu_count);
}

rondo_status machine_open_device(int local_rank, struct location *location) {
    struct settings settings;
    struct gpu_device device;
    int count = 0;
    RETURN_IF_FAILED(settings_load(&settings));
    RETURN_IF_FAILED(gpu_count(&settings, &count));
    name_host(&settings, location);
    location->device = count ? local_rank % count : RONDO_DEVICE_HOST;
    if (count == 0) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(gpu_device_find(location->device, &settings, &device));
    RETURN_IF_CUDA_FAILED(cuda.context_set(device.context));
    RETURN_IF_CUDA_FAILED(cuda.device_uuid(&location->gpu, location->device));
    RETURN_IF_CUDA_FAILED(cuda.device_name(location->gpu_name, NAME_BYTES, location->device));
    RETURN_IF_CUDA_FAILED(cuda.driver_version(&location->driver_version));
    const enum mps_state mps = gpu_mps_state(location->device);
    location->is_under_mps = mps == MPS_ON;
    location->may_be_under_mps = mps != MPS_OFF;
    return RONDO_OK;
}

static enum path path_to(const rondo_comm *comm, int peer) {
    static const enum path gpu_paths[] = {[GPU_PATH_SAME_GPU] = PATH_SAME_GPU,
                                          [GPU_PATH_NVLINK] = PATH_NVLINK,
                                          [GPU_PATH_PCIE] = PATH_PCIE,
                                          [GPU_PATH_HOST] = PATH_PINNED};
    if (peer_is_remote(&comm->peers, peer)) {
        return comm->remote.plugin ? PATH_PLUGIN : PATH_TCP;
    }
    const struct gpu_executor *gpu = comm->executor.gpu;
    if (!gpu) {
        return PATH_SHARED_MEMORY;
    }
    const int index = gpu_peers_find(&gpu->peers, peer);
    return index < 0 ? PATH_STAGED : gpu_paths[gpu->inboxes.paths[index]];
}

rondo_status machine_find_path(const rondo_comm *comm, int peer, struct reply *reply) {
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    reply->path = path_to(object, peer);
    if (reply->path == PATH_PINNED) {
        const struct gpu_executor *gpu = object->executor.gpu;
        reply->cause = gpu->inboxes.causes[gpu_peers_find(&gpu->peers, peer)];
    }
    return handle_leave(RONDO_OK);
}
