/* The strict plugin's dealings with the CUDA driver, real or simulated. */
#include "gpu/driver.h"
#include "sim/nic.h"
#include "strict.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FIND_FUNCTION(member, symbol, parameters)                                                  \
    *(void **)&driver.member = dlsym(library, #symbol);

static struct cuda_driver driver; /* zeros unless it was loaded before init */
static sim_dma_function *simulated_dma;
static bool copies_on_streams;
static cu_context first_context; /* NULL unless every call must have it */
static enum gpu_mode mode;

static enum gpu_mode read_mode(void) {
    const char *word = getenv("STRICT_NET_GPU");
    if (!word) {
        return GPU_NEVER;
    }
    if (strcmp(word, "pretend") == 0) {
        return GPU_PRETENDED;
    }
    REQUIRE(strcmp(word, "offer") == 0 || strcmp(word, "only") == 0,
            "STRICT_NET_GPU is pretend, offer or only");
    return strcmp(word, "only") == 0 ? GPU_ONLY : GPU_OFFERED;
}

void strict_gpu_init(void) {
    mode = read_mode();
    const bool demands_context = getenv("STRICT_NET_CONTEXT");
    void *library = demands_context || mode >= GPU_OFFERED
                        ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)
                        : NULL;
    if (library) {
        FOR_EACH_CUDA_FUNCTION(FIND_FUNCTION)
        *(void **)&simulated_dma = dlsym(library, "sim_dma");
    }
    copies_on_streams = !simulated_dma || getenv("STRICT_NET_STREAMS");
    first_context = demands_context ? strict_current_context() : NULL;
    REQUIRE(first_context || !demands_context, "init has the communicator's CUDA context");
}

enum gpu_mode strict_gpu_mode(void) {
    return mode;
}

void *strict_current_context(void) {
    cu_context current = NULL;
    return driver.context_current && driver.context_current(&current) == CU_SUCCESS ? current
                                                                                    : NULL;
}

void strict_check_cuda_context(const void *own) {
    const void *expected = first_context ? first_context : own;
    REQUIRE(!expected || strict_current_context() == expected,
            "every call has the communicator's CUDA context");
}

/* ---- Registration ---- */

struct pointer_facts {
    unsigned memory_type; /* 0 for pageable memory */
    int ordinal;
};

static struct pointer_facts facts_of(const char *pointer) {
    static const int attributes[] = {CU_POINTER_MEMORY_TYPE, CU_POINTER_DEVICE_ORDINAL};
    struct pointer_facts facts = {0};
    void *values[] = {&facts.memory_type, &facts.ordinal};
    if (driver.pointer_attributes) {
        driver.pointer_attributes(2, attributes, values, (uintptr_t)pointer);
    }
    return facts;
}

static void check_byte(const char *byte, int kind) {
    const struct pointer_facts facts = facts_of(byte);
    int ordinal = -1;
    if (kind == NET_MEMORY_HOST) {
        REQUIRE(facts.memory_type != CU_MEMORY_DEVICE, "device memory is registered as such");
        REQUIRE(facts.memory_type != CU_MEMORY_HOST || mode != GPU_ONLY,
                "a GPU's payloads are in device memory, not in pinned host memory");
    } else {
        REQUIRE(facts.memory_type == CU_MEMORY_DEVICE &&
                    driver.context_device(&ordinal) == CU_SUCCESS && facts.ordinal == ordinal,
                "device memory is on the GPU of the communicator's context");
    }
}

void strict_gpu_register(struct connection *connection, struct region *region) {
    if (mode < GPU_OFFERED) {
        return;
    }
    check_byte(region->start, region->kind);
    check_byte(region->start + region->bytes - 1, region->kind);
    if (region->kind == NET_MEMORY_CUDA) {
        REQUIRE(connection->cuda_context, "a connection for device memory is made in its context");
        region->shadow = calloc(1, region->bytes);
        REQUIRE(region->shadow, "there must be memory");
        REQUIRE(!copies_on_streams ||
                    driver.stream_create(&region->stream, CU_STREAM_NONBLOCKING) == CU_SUCCESS,
                "there must be a stream");
    }
}

void strict_gpu_deregister(struct region *region) {
    if (region->stream) {
        driver.stream_destroy(region->stream);
    }
    free(region->shadow);
}

void strict_check_dma_buffer(const void *data, size_t bytes, uint64_t offset, int file) {
    if (mode == GPU_PRETENDED) {
        REQUIRE(offset == bytes && file == 0, "a dma-buf is passed whole");
        return;
    }
    REQUIRE(fcntl(file, F_GETFD) >= 0, "a dma-buf is open while it is registered");
    REQUIRE(((uintptr_t)data | offset) % (size_t)getpagesize() == 0, "a dma-buf starts on a page");
    struct sim_dma_buffer exported;
    REQUIRE(!simulated_dma ||
                (pread(file, &exported, sizeof exported, 0) == sizeof exported &&
                 exported.address + offset == (uintptr_t)data && offset + bytes <= exported.bytes),
            "a dma-buf holds the memory that is registered");
}

/* ---- Data ---- */

bool strict_gpu_copy(const struct region *region, void *to, const void *from, size_t bytes) {
    if (bytes == 0) {
        return true;
    }
    if (!copies_on_streams) {
        simulated_dma(to, from, bytes);
        return true;
    }
    return driver.copy_async((uintptr_t)to, (uintptr_t)from, bytes, region->stream) == CU_SUCCESS &&
           driver.stream_synchronize(region->stream) == CU_SUCCESS;
}
