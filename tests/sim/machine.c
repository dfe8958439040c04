/*
 * The machine is one sparse file: this struct, and then a fixed range for each allocation. Locks on
 * the file's bytes end with their process. Byte 0 guards the tables, and a process holds the byte
 * with its own number to show that it lives.
 */
#include "sim/machine.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ALLOCATION_SPACING ((off_t)1 << 38)

enum {
    MOST_HOSTS = 1024,
    MOST_CLIENTS = 128, /* of one GPU */
    MOST_ALLOCATIONS = 16384,
    MOST_HOLDS = 65536,
    NAME_BYTES = 256
};

struct client {
    atomic_uint process; /* 0 if the row is free */
    atomic_int resident_threads;
};

struct gpu {
    struct client clients[MOST_CLIENTS];
    struct sim_traffic traffic[SIM_PLACES];
};

struct host {
    char name[NAME_BYTES];
    struct gpu gpus[SIM_MOST_GPUS];
};

struct allocation_row {
    size_t bytes;
    uint32_t serial;
    int host;
    int gpu;
    int holds; /* 0 if the row is free */
};

struct hold {
    uint32_t process;
    uint32_t index;
};

struct machine {
    struct sim_description description;
    uint32_t process_count;
    uint32_t allocation_count;
    uint32_t hold_count;
    int host_count;
    atomic_bool has_released_writes;
    struct allocation_row allocations[MOST_ALLOCATIONS];
    struct hold holds[MOST_HOLDS];
    struct host hosts[MOST_HOSTS];
};

static struct machine *machine;
static int file;
static uint32_t own_process;
static int own_host;

void sim_fail(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulator: %s\n", text);
    abort();
}

static off_t offset_of(uint32_t index) {
    return (index + 1) * ALLOCATION_SPACING;
}

static void *map(void *fixed_address, size_t bytes, off_t offset) {
    void *memory = mmap(fixed_address, bytes, PROT_READ | PROT_WRITE,
                        MAP_SHARED | (fixed_address ? MAP_FIXED : 0), file, offset);
    if (memory == MAP_FAILED) {
        sim_fail("cannot map %zu bytes of the machine: %s", bytes, strerror(errno));
    }
    return memory;
}

/* ---- The description ---- */

struct sim_description sim_describe(int gpus, enum sim_link links) {
    struct sim_description description = {.gpus = gpus,
                                          .sms = 4,
                                          .driver_version = 1000 * SIM_CUDA_MAJOR,
                                          .memory_bytes = (size_t)4 << 30};
    memset(description.links, links, sizeof description.links);
    return description;
}

void sim_set_link(struct sim_description *description, int one, int other, enum sim_link link) {
    description->links[one][other] = link;
    description->links[other][one] = link;
}

bool sim_set_pci_tree(struct sim_description *description, const char *list) {
    for (int gpu = 0; gpu < description->gpus; gpu++, list += SIM_PCI_DEPTH + 1) {
        const char ending = gpu + 1 < description->gpus ? ',' : '\0';
        if (strspn(list, "0123456789") != SIM_PCI_DEPTH || list[SIM_PCI_DEPTH] != ending) {
            return false;
        }
        description->pci_tree[gpu] = (int)strtol(list, NULL, 10);
    }
    return true;
}

/* In the terms of plugin/mock_nvml.c. GPUs whose NVLinks are all up meet at a switch. */
static void describe_links_to_nvml(FILE *text, const struct sim_description *description, int gpu,
                                   bool has_switch) {
    if (has_switch) {
        fputs("=s", text);
        return;
    }
    char separator = '=';
    for (int peer = 0; peer < description->gpus; peer++) {
        const enum sim_link link = description->links[gpu][peer];
        if (peer != gpu && (link == SIM_NVLINK || link == SIM_LINK_DOWN)) {
            fprintf(text, "%c%s%x", separator, link == SIM_LINK_DOWN ? "!" : "",
                    SIM_FIRST_PCI_BUS + peer);
            separator = ',';
        }
    }
}

static void list_gpus(FILE *text, const struct sim_description *description) {
    bool has_switch = true;
    for (int gpu = 0; gpu < description->gpus; gpu++) {
        for (int peer = 0; peer < gpu; peer++) {
            has_switch &= description->links[gpu][peer] == SIM_NVLINK;
        }
    }
    for (int gpu = 0; gpu < description->gpus; gpu++) {
        fprintf(text, "%s%x", gpu ? " " : "", SIM_FIRST_PCI_BUS + gpu);
        describe_links_to_nvml(text, description, gpu, has_switch);
    }
}

static void list_pci_tree(FILE *text, const struct sim_description *description) {
    for (int gpu = 0; gpu < description->gpus; gpu++) {
        fprintf(text, "%s%0*d", gpu ? " " : "", SIM_PCI_DEPTH, description->pci_tree[gpu]);
    }
}

static void list_pairs_without_access(FILE *text, const struct sim_description *description) {
    for (int gpu = 0; gpu < description->gpus; gpu++) {
        for (int peer = 0; peer < gpu; peer++) {
            if (description->links[gpu][peer] == SIM_NO_PEER_ACCESS) {
                fprintf(text, "%x-%x ", SIM_FIRST_PCI_BUS + peer, SIM_FIRST_PCI_BUS + gpu);
            }
        }
    }
}

static void describe_to_nvml(const char *variable,
                             void (*list)(FILE *text, const struct sim_description *description)) {
    char *value;
    size_t bytes;
    FILE *text = open_memstream(&value, &bytes);
    list(text, &machine->description);
    fclose(text);
    setenv(variable, value, 1);
    free(value);
}

void machine_create(const struct sim_description *description) {
    if (machine) {
        munmap(machine, sizeof *machine);
        close(file);
    }
    file = memfd_create("rondo-sim", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, offset_of(MOST_ALLOCATIONS)) != 0) {
        sim_fail("cannot make the machine: %s", strerror(errno));
    }
    machine = map(NULL, sizeof *machine, 0);
    machine->description = *description;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), file);
    setenv("SIM_MACHINE", path, 1);
    describe_to_nvml("MOCK_NVML", list_gpus);
    describe_to_nvml("MOCK_NVML_TREE", list_pci_tree);
    describe_to_nvml("MOCK_NVML_NO_P2P", list_pairs_without_access);
}

void machine_release_writes(void) {
    machine->has_released_writes = true;
}

bool machine_holds_writes(void) {
    return !machine->has_released_writes;
}

/* ---- Processes and hosts ---- */

static void set_lock(uint32_t byte, short type) {
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    while (fcntl(file, F_SETLKW, &lock) != 0) {
        if (errno != EINTR) {
            sim_fail("cannot lock the machine: %s", strerror(errno));
        }
    }
}

static void lock_tables(void) {
    set_lock(0, F_WRLCK);
}

static void unlock_tables(void) {
    set_lock(0, F_UNLCK);
}

static bool lives(uint32_t process) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = process, .l_len = 1};
    return process == own_process || (fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

static int find_or_add_host(void) {
    char name[NAME_BYTES] = "";
    const char *id = getenv("NCCL_HOSTID");
    if (id) {
        snprintf(name, sizeof name, "%s", id);
    } else {
        gethostname(name, sizeof name - 1);
    }
    for (int host = 0; host < machine->host_count; host++) {
        if (strcmp(machine->hosts[host].name, name) == 0) {
            return host;
        }
    }
    if (machine->host_count == MOST_HOSTS) {
        sim_fail("there are more than %d hosts", MOST_HOSTS);
    }
    memcpy(machine->hosts[machine->host_count].name, name, sizeof name);
    return machine->host_count++;
}

const struct sim_description *machine_join(void) {
    const char *path = getenv("SIM_MACHINE");
    if (!path) {
        return NULL;
    }
    file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) {
        sim_fail("cannot open the machine, %s: %s", path, strerror(errno));
    }
    machine = map(NULL, sizeof *machine, 0);
    lock_tables();
    own_process = ++machine->process_count;
    set_lock(own_process, F_WRLCK);
    own_host = find_or_add_host();
    unlock_tables();
    return &machine->description;
}

int machine_own_host(void) {
    return own_host;
}

int machine_host_count(void) {
    return machine->host_count;
}

const char *machine_host_name(int host) {
    return machine->hosts[host].name;
}

/* ---- Memory ---- */

static void add_hold(uint32_t index) {
    if (machine->hold_count == MOST_HOLDS) {
        sim_fail("device memory is mapped more than %d times", MOST_HOLDS);
    }
    machine->holds[machine->hold_count++] = (struct hold){own_process, index};
    machine->allocations[index].holds++;
}

static void remove_hold(struct hold *hold) {
    struct allocation_row *row = &machine->allocations[hold->index];
    if (--row->holds == 0) {
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_of(hold->index),
                  ALLOCATION_SPACING);
    }
    *hold = machine->holds[--machine->hold_count];
}

static void remove_holds_of_the_dead(void) {
    for (uint32_t i = machine->hold_count; i-- > 0;) {
        if (!lives(machine->holds[i].process)) {
            remove_hold(&machine->holds[i]);
        }
    }
}

static size_t count_free_bytes(int gpu) {
    remove_holds_of_the_dead();
    size_t bytes = machine->description.memory_bytes;
    for (uint32_t index = 0; index < machine->allocation_count; index++) {
        const struct allocation_row *row = &machine->allocations[index];
        if (row->holds > 0 && row->host == own_host && row->gpu == gpu) {
            bytes -= row->bytes;
        }
    }
    return bytes;
}

size_t machine_free_bytes(int gpu) {
    lock_tables();
    const size_t bytes = count_free_bytes(gpu);
    unlock_tables();
    return bytes;
}

bool machine_allocate(int gpu, size_t bytes, struct allocation *allocation) {
    lock_tables();
    bool fits = bytes <= count_free_bytes(gpu) && bytes <= ALLOCATION_SPACING;
    uint32_t index = 0;
    while (index < machine->allocation_count && machine->allocations[index].holds > 0) {
        index++;
    }
    fits &= index < MOST_ALLOCATIONS;
    if (fits) {
        struct allocation_row *row = &machine->allocations[index];
        *row = (struct allocation_row){bytes, row->serial + 1, own_host, gpu, 0};
        *allocation = (struct allocation){index, row->serial};
        machine->allocation_count += index == machine->allocation_count;
        add_hold(index);
    }
    unlock_tables();
    return fits;
}

bool machine_hold(struct allocation allocation) {
    lock_tables();
    remove_holds_of_the_dead();
    const struct allocation_row *row = &machine->allocations[allocation.index % MOST_ALLOCATIONS];
    const bool exists = row->holds > 0 && row->serial == allocation.serial && row->host == own_host;
    if (exists) {
        add_hold(allocation.index);
    }
    unlock_tables();
    return exists;
}

void machine_let_go(struct allocation allocation) {
    lock_tables();
    struct hold *hold = machine->holds;
    while (hold->process != own_process || hold->index != allocation.index) {
        hold++;
    }
    remove_hold(hold);
    unlock_tables();
}

void *machine_map(struct allocation allocation, size_t bytes, void *fixed_address) {
    return map(fixed_address, bytes, offset_of(allocation.index));
}

/* ---- SMs ---- */

static struct gpu *own_gpu(int gpu) {
    return &machine->hosts[own_host].gpus[gpu];
}

int machine_add_client(int gpu) {
    struct client *clients = own_gpu(gpu)->clients;
    lock_tables();
    int client = 0;
    while (clients[client].process && lives(clients[client].process)) {
        if (++client == MOST_CLIENTS) {
            sim_fail("more than %d processes use GPU %d", MOST_CLIENTS, gpu);
        }
    }
    clients[client].resident_threads = 0;
    clients[client].process = own_process;
    unlock_tables();
    return client;
}

static int threads_of_other_clients(const struct client *clients, int own) {
    int threads = 0;
    for (int client = 0; client < MOST_CLIENTS && clients[client].process; client++) {
        const int resident = clients[client].resident_threads;
        if (client != own && resident > 0 && lives(clients[client].process)) {
            threads += resident;
        }
    }
    return threads;
}

/* Each adds its own before it counts the others', so of two that race at least one sees both. */
bool machine_take_threads(int gpu, int client, int count) {
    struct client *clients = own_gpu(gpu)->clients;
    int threads = atomic_fetch_add(&clients[client].resident_threads, count) + count;
    if (machine->description.has_mps) {
        threads += threads_of_other_clients(clients, client);
    }
    if (threads > machine->description.sms * SIM_THREADS_PER_SM) {
        machine_return_threads(gpu, client, count);
        return false;
    }
    return true;
}

void machine_return_threads(int gpu, int client, int count) {
    atomic_fetch_sub(&own_gpu(gpu)->clients[client].resident_threads, count);
}

/* ---- Traffic. A reader orders itself after the work by waiting for its streams. ---- */

void machine_add_traffic(int gpu, int place, struct sim_traffic traffic) {
    struct sim_traffic *total = &own_gpu(gpu)->traffic[place];
    __atomic_add_fetch(&total->bytes_read, traffic.bytes_read, __ATOMIC_RELAXED);
    __atomic_add_fetch(&total->bytes_written, traffic.bytes_written, __ATOMIC_RELAXED);
    __atomic_add_fetch(&total->polls, traffic.polls, __ATOMIC_RELAXED);
    __atomic_add_fetch(&total->bytes_signalled, traffic.bytes_signalled, __ATOMIC_RELAXED);
}

struct sim_traffic machine_traffic(int host, int gpu, int place) {
    const struct sim_traffic *total = &machine->hosts[host].gpus[gpu].traffic[place];
    return (struct sim_traffic){__atomic_load_n(&total->bytes_read, __ATOMIC_RELAXED),
                                __atomic_load_n(&total->bytes_written, __ATOMIC_RELAXED),
                                __atomic_load_n(&total->polls, __ATOMIC_RELAXED),
                                __atomic_load_n(&total->bytes_signalled, __ATOMIC_RELAXED)};
}
