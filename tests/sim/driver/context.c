#include "sim/driver/context.h"

#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    DEFAULT_QUEUES = 8,
    DEFAULT_QUEUES_UNDER_MPS = 2
};

const struct sim_description *description;
pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;

static pid_t started_in;
static int device_count;
static int visible_gpus[SIM_MOST_GPUS];
static cu_context primary_contexts[SIM_MOST_GPUS];
static THREAD_LOCAL cu_context current;

void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) {
        sim_fail("out of memory");
    }
    return memory;
}

void start_thread(const char *name, void *(*main)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, main, argument) != 0) {
        sim_fail("cannot start a thread");
    }
    pthread_setname_np(thread, name);
    pthread_detach(thread);
}

cu_result cuGetErrorString(cu_result result, const char **text) {
    static const char *const texts[] = {
        [CU_SUCCESS] = "no error",
        [CU_ERROR_INVALID_VALUE] = "invalid argument",
        [CU_ERROR_OUT_OF_MEMORY] = "out of memory",
        [CU_ERROR_NOT_INITIALIZED] = "the driver has not started in this process",
        [CU_ERROR_NO_DEVICE] = "there is no device",
        [CU_ERROR_INVALID_DEVICE] = "there is no such device",
        [CU_ERROR_INVALID_IMAGE] = "invalid image",
        [CU_ERROR_INVALID_CONTEXT] = "invalid context",
        [CU_ERROR_PEER_ACCESS_UNSUPPORTED] = "the devices have no peer access",
        [CU_ERROR_INVALID_HANDLE] = "invalid handle",
        [CU_ERROR_ILLEGAL_STATE] = "the object is in the wrong state",
        [CU_ERROR_NOT_FOUND] = "there is no such symbol",
        [CU_ERROR_NOT_READY] = "not ready",
        [CU_ERROR_PEER_ACCESS_ALREADY_ENABLED] = "peer access is on already",
        [CU_ERROR_ASSERT] = "a device-side assertion failed",
        [CU_ERROR_ALREADY_REGISTERED] = "the memory is registered already",
        [CU_ERROR_NOT_REGISTERED] = "the memory is not registered",
        [CU_ERROR_NOT_SUPPORTED] = "not supported",
        [CU_ERROR_CAPTURE_UNSUPPORTED] = "not allowed during a capture",
        [CU_ERROR_CAPTURE_INVALIDATED] = "the capture has failed",
        [CU_ERROR_CAPTURE_ISOLATION] = "a capture would depend on work outside it",
        [CU_ERROR_CAPTURED_EVENT] = "the event was recorded in a capture"};
    *text = (size_t)result < COUNT_OF(texts) ? texts[result] : NULL;
    return *text ? CU_SUCCESS : CU_ERROR_INVALID_VALUE;
}

/* ---- Devices ---- */

/* As in CUDA, the list ends at the first entry that names no GPU. */
static void find_visible_gpus(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (; device_count < description->gpus; device_count++) {
        long gpu = device_count;
        if (list) {
            char *end;
            gpu = strtol(list, &end, 10);
            if (end == list || gpu < 0 || gpu >= description->gpus) {
                return;
            }
            list = end + (*end == ',');
        }
        visible_gpus[device_count] = (int)gpu;
    }
}

cu_result cuInit(unsigned flags) {
    LOCK_DRIVER();
    if (!started_in) {
        started_in = getpid();
        description = machine_join();
        if (description) {
            find_visible_gpus();
        }
    }
    if (flags != 0 || started_in != getpid()) {
        return flags != 0 ? CU_ERROR_INVALID_VALUE : CU_ERROR_NOT_INITIALIZED;
    }
    return device_count > 0 ? CU_SUCCESS : CU_ERROR_NO_DEVICE;
}

cu_result cuDriverGetVersion(int *version) {
    *version = description ? description->driver_version : 0;
    return CU_SUCCESS;
}

cu_result cuDeviceGetCount(int *count) {
    *count = device_count;
    return started_in ? CU_SUCCESS : CU_ERROR_NOT_INITIALIZED;
}

int gpu_of_ordinal(int ordinal) {
    return ordinal >= 0 && ordinal < device_count ? visible_gpus[ordinal] : -1;
}

static cu_result check_ordinal(int ordinal) {
    return gpu_of_ordinal(ordinal) < 0 ? CU_ERROR_INVALID_DEVICE : CU_SUCCESS;
}

cu_result cuDeviceGetName(char *name, int bytes, int device) {
    snprintf(name, (size_t)bytes, "Simulated GPU");
    return check_ordinal(device);
}

cu_result cuDeviceGetUuid_v2(cu_uuid *uuid, int device) {
    const int identity[sizeof *uuid / sizeof(int)] = {machine_own_host(), gpu_of_ordinal(device)};
    memcpy(uuid, identity, sizeof *uuid);
    return check_ordinal(device);
}

cu_result cuDeviceTotalMem_v2(size_t *bytes, int device) {
    RETURN_IF_ERROR(check_ordinal(device));
    *bytes = description->memory_bytes;
    return CU_SUCCESS;
}

cu_result cuDeviceGetAttribute(int *value, int attribute, int device) {
    RETURN_IF_ERROR(check_ordinal(device));
    const struct {
        int attribute;
        int value;
    } rows[] = {{CU_DEVICE_MULTIPROCESSOR_COUNT, description->sms},
                {CU_DEVICE_PCI_DOMAIN, 0},
                {CU_DEVICE_PCI_BUS, SIM_FIRST_PCI_BUS + gpu_of_ordinal(device)},
                {CU_DEVICE_PCI_DEVICE, 0},
                {CU_DEVICE_COMPUTE_MAJOR, 9},
                {CU_DEVICE_COMPUTE_MINOR, 0},
                {CU_DEVICE_HAS_VIRTUAL_MEMORY, !getenv("SIM_NO_VIRTUAL_MEMORY")},
                {CU_DEVICE_EXPORTS_DESCRIPTORS, 1},
                {CU_DEVICE_HAS_RDMA_ON_VIRTUAL_MEMORY, 1},
                {CU_DEVICE_HAS_RDMA, !getenv("SIM_NO_GPUDIRECT")},
                {CU_DEVICE_MPS_ENABLED, description->has_mps}};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        if (rows[i].attribute == attribute) {
            *value = rows[i].value;
            return CU_SUCCESS;
        }
    }
    return CU_ERROR_INVALID_VALUE;
}

bool gpus_are_peers(int one, int other) {
    const enum sim_link link = description->links[one][other];
    return one == other || (link != SIM_NO_PEER_ACCESS && link != SIM_ISOLATED);
}

/* ---- Contexts ---- */

static int count_hardware_queues(void) {
    const char *setting = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const long count = setting ? strtol(setting, NULL, 10) : 0;
    if (count > 0 && count <= MOST_HARDWARE_QUEUES) {
        return (int)count;
    }
    return description->has_mps ? DEFAULT_QUEUES_UNDER_MPS : DEFAULT_QUEUES;
}

cu_context context_of_device(int ordinal, bool *is_new) {
    *is_new = !primary_contexts[ordinal];
    if (*is_new) {
        cu_context made = allocate(sizeof *made);
        made->ordinal = ordinal;
        made->gpu = gpu_of_ordinal(ordinal);
        made->client = machine_add_client(made->gpu);
        made->queue_count = count_hardware_queues();
        TAILQ_INIT(&made->busy_streams);
        primary_contexts[ordinal] = made;
    }
    return primary_contexts[ordinal];
}

cu_result context_current(cu_context *context) {
    *context = current;
    return current ? current->error : CU_ERROR_INVALID_CONTEXT;
}

void context_notify(cu_context context) {
    atomic_fetch_add(&context->changes, 1);
    syscall(SYS_futex, &context->changes, FUTEX_WAKE_PRIVATE, 1);
}

cu_result cuCtxGetCurrent(cu_context *context) {
    *context = current;
    return CU_SUCCESS;
}

cu_result cuCtxSetCurrent(cu_context context) {
    current = context;
    return CU_SUCCESS;
}

cu_result cuCtxGetDevice(int *device) {
    *device = current ? current->ordinal : -1;
    return current ? CU_SUCCESS : CU_ERROR_INVALID_CONTEXT;
}

cu_result cuCtxGetId(cu_context context, unsigned long long *id) {
    *id = context ? (unsigned)context->ordinal + 1 : 0;
    return context ? CU_SUCCESS : CU_ERROR_INVALID_CONTEXT;
}
