/*
 * The simulated machine, which all processes of a job share: its description, its device memory
 * and the traffic on its links. Every host has the same GPUs. A host is named by NCCL_HOSTID, or
 * else by its host name.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum {
    SIM_MOST_GPUS = 64, /* on one host */
    /* A place is where memory lies: on one of the host's GPUs, or in the host's own. */
    SIM_HOST_MEMORY = SIM_MOST_GPUS,
    SIM_PLACES,
    SIM_CUDA_MAJOR = 13, /* an older driver cannot load the kernels */
    SIM_FIRST_PCI_BUS = 0x80,
    SIM_THREADS_PER_SM = 1024,
    SIM_PCI_DEPTH = 4
};

enum sim_link {
    SIM_NVLINK,
    SIM_PCIE,
    SIM_NO_PEER_ACCESS,
    SIM_LINK_DOWN, /* the driver still maps memory across it */
    SIM_ISOLATED   /* NVML offers peer access over PCIe, but CUDA refuses it, as across cgroups */
};

/* What becomes of a kernel's writes to another GPU. */
enum sim_writes {
    SIM_WRITES_ARRIVE,
    SIM_WRITES_DROPPED, /* as by an IOMMU */
    SIM_WRITES_STUCK    /* until machine_release_writes */
};

struct sim_description {
    int gpus;
    int sms;
    int driver_version; /* as from cuDriverGetVersion */
    size_t memory_bytes;
    bool has_mps;        /* processes then share a GPU's SMs, where else each has all of them */
    unsigned delay_seed; /* 0 for no random delays */
    uint8_t links[SIM_MOST_GPUS][SIM_MOST_GPUS];
    uint8_t writes[SIM_MOST_GPUS][SIM_MOST_GPUS]; /* by the writer, and then the target */
    /* A decimal digit each for a GPU's NUMA node, host bridge, outer PCI switch and inner one. */
    int pci_tree[SIM_MOST_GPUS];
};

/* A poll is a volatile or acquiring load, and its bytes do not count as read. */
struct sim_traffic {
    uint64_t bytes_read;
    uint64_t bytes_written;
    uint64_t polls;
    uint64_t bytes_signalled; /* the part of `bytes_written` that volatile stores wrote */
};

/* Device memory. The serial number tells it from what had its index before. */
struct allocation {
    uint32_t index;
    uint32_t serial;
};

/* Prints the message and aborts, which fails the test. */
_Noreturn void sim_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* ---- For the process that starts a job ---- */

/* All GPUs are under one PCI switch. */
struct sim_description sim_describe(int gpus, enum sim_link links);
void sim_set_link(struct sim_description *description, int one, int other, enum sim_link link);

/* As in "0000,0001,1000". False unless the list has the digits of each GPU. */
bool sim_set_pci_tree(struct sim_description *description, const char *list);

/* Processes that this one starts from now on find the machine, for as long as this one lives. */
void machine_create(const struct sim_description *description);

/* Hosts are numbered in the order in which they start the driver. */
int machine_host_count(void);
const char *machine_host_name(int host);

/* What a GPU's kernels and copies have done to the memory at a place. */
struct sim_traffic machine_traffic(int host, int gpu, int place);

/* Any process of the job may call it. Stuck writes then arrive, as do all later ones. */
void machine_release_writes(void);

/* ---- For the driver. One thread at a time calls these, but for the last four. ---- */

/* Returns NULL if no process has made a machine for this one. */
const struct sim_description *machine_join(void);
int machine_own_host(void);

/* Memory stays allocated until each process that holds it has let go or ended. */
bool machine_allocate(int gpu, size_t bytes, struct allocation *allocation);
bool machine_hold(struct allocation allocation);
void machine_let_go(struct allocation allocation);
size_t machine_free_bytes(int gpu);
void *machine_map(struct allocation allocation, size_t bytes, void *fixed_address);

/* Makes this process a user of the GPU's SMs, and returns its number among those. */
int machine_add_client(int gpu);

bool machine_take_threads(int gpu, int client, int count);
void machine_return_threads(int gpu, int client, int count);
void machine_add_traffic(int gpu, int place, struct sim_traffic traffic);
bool machine_holds_writes(void);
