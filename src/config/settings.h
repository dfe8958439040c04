/* Settings, read from the environment and NCCL's files each time a communicator is made. */
#pragma once

#include "rondo.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SETTING_TEXT_BYTES = 256,
    SETTING_LIST_BYTES = 1024, /* as much as NCCL takes from a line of its files */
    SETTING_PATH_BYTES = 4096,
    ENCRYPTION_KEY_BYTES = 32
};

enum device_choice {
    DEVICE_CHOICE_AUTO,
    DEVICE_CHOICE_HOST
};

/* From slowest to fastest on each architecture. */
enum isa {
    ISA_AUTO,
    ISA_PORTABLE,
    ISA_AVX2,
    ISA_AVX512,
    ISA_NEON
};

enum gpu_schedule {
    GPU_SCHEDULE_AUTO,
    GPU_SCHEDULE_EACH,
    GPU_SCHEDULE_PROXY
};

enum gpu_waiter {
    GPU_WAITER_AUTO,
    GPU_WAITER_KERNEL,
    GPU_WAITER_STREAM,
    GPU_WAITER_YIELD
};

/* The farthest that a GPU may be from another or a NIC that uses its memory, in NCCL's words. */
enum p2p_level {
    P2P_LEVEL_DEFAULT,
    P2P_LEVEL_LOC, /* none */
    P2P_LEVEL_NVL, /* NVLink */
    P2P_LEVEL_PIX, /* one PCI switch */
    P2P_LEVEL_PXB, /* several */
    P2P_LEVEL_PHB, /* one NUMA node */
    P2P_LEVEL_SYS
};

enum socket_family {
    SOCKET_FAMILY_ANY,
    SOCKET_FAMILY_V4,
    SOCKET_FAMILY_V6
};

/* Zeros for any port. */
struct port_range {
    int first;
    int last;
};

struct encryption {
    bool is_on;
    uint8_t key[ENCRYPTION_KEY_BYTES];
};

struct settings {
    enum device_choice device;          /* RONDO_DEVICE=auto|host */
    enum isa isa;                       /* RONDO_ISA=auto|portable|avx2|avx512|neon */
    char algo[SETTING_LIST_BYTES];      /* RONDO_ALGO; algo_policy_parse reads it */
    char nccl_algo[SETTING_LIST_BYTES]; /* NCCL_ALGO; likewise */
    char proto[SETTING_LIST_BYTES];     /* NCCL_PROTO; likewise */
    double init_timeout;                /* RONDO_INIT_TIMEOUT, seconds; 0 is none; default 600 */
    double timeout;                     /* RONDO_TIMEOUT, seconds; 0 is none, the default */
    double warn_after;                  /* RONDO_WARN_AFTER, seconds; default 60 */
    double hold_streams;                /* 0 lets Rondo choose */
    enum gpu_schedule gpu_schedule;     /* RONDO_GPU_SCHEDULE=auto|each|proxy */
    enum gpu_waiter gpu_waiter;         /* RONDO_GPU_WAIT=auto|kernel|stream|yield */
    bool gpu_staging;                   /* RONDO_GPU_STAGING: even within one context */
    bool p2p_disable;                   /* NCCL_P2P_DISABLE, or NCCL_P2P_LEVEL=LOC */
    enum p2p_level p2p_level;           /* NCCL_P2P_LEVEL */
    bool pxn_disable;                   /* NCCL_PXN_DISABLE, or NCCL_P2P_PXN_LEVEL=0 */
    bool shm_disable;                   /* NCCL_SHM_DISABLE */
    int max_blocks;                     /* NCCL_MAX_CTAS or NCCL_MAX_NCHANNELS; 0 when unset */
    int blocking;                       /* NCCL_COMM_BLOCKING; -1 when unset */

    bool network;                               /* RONDO_NETWORK */
    char root[SETTING_TEXT_BYTES];              /* RONDO_ROOT */
    char comm_id[SETTING_TEXT_BYTES];           /* NCCL_COMM_ID */
    char secret[SETTING_TEXT_BYTES];            /* RONDO_SECRET */
    struct encryption encryption;               /* RONDO_ENCRYPT; encryption_choose completes it */
    char host_id[SETTING_LIST_BYTES];           /* NCCL_HOSTID */
    char socket_interfaces[SETTING_LIST_BYTES]; /* NCCL_SOCKET_IFNAME */
    bool interfaces_are_gloos;                  /* they are GLOO_SOCKET_IFNAME's, after a "=" */
    char public_address[SETTING_TEXT_BYTES];    /* RONDO_PUBLIC_ADDRESS */
    enum socket_family socket_family;           /* NCCL_SOCKET_FAMILY */
    struct port_range ports;                    /* RONDO_PORTS */
    double net_timeout;                         /* RONDO_NET_TIMEOUT, seconds; 0 is none */
    int channels;                               /* RONDO_CHANNELS; 0 lets Rondo choose */
    int socket_threads;                         /* NCCL_SOCKET_NTHREADS; -1 when unset */

    char net[SETTING_TEXT_BYTES];        /* NCCL_NET */
    char net_plugin[SETTING_LIST_BYTES]; /* NCCL_NET_PLUGIN */
    int net_plugin_version;              /* RONDO_NET_PLUGIN_VERSION; 0 is the newest */
    enum p2p_level net_gdr_level;        /* NCCL_NET_GDR_LEVEL */
    bool ib_disable;                     /* NCCL_IB_DISABLE */

    char trace[SETTING_PATH_BYTES];           /* RONDO_TRACE */
    char proxy_profile[SETTING_PATH_BYTES];   /* NCCL_PROXY_PROFILE */
    char profiler_plugin[SETTING_LIST_BYTES]; /* NCCL_PROFILER_PLUGIN */
    int trace_megabytes;                      /* RONDO_TRACE_MEMORY */
};

/*
 * Also sets up the log. A malformed RONDO_ value is RONDO_ERROR_ARGUMENT, and the message names it.
 * A malformed NCCL_ value gets a warning, and counts as unset.
 */
rondo_status settings_load(struct settings *settings);

struct setting_description {
    const char *name;
    const char *alias;         /* another name for it, or NULL */
    const char *value;         /* in force, as the user wrote it; "" for none */
    const char *default_value; /* "" for none */
    const char *origin;        /* "the environment" or a file's path; NULL for the default */
    const char *accepted;      /* which values it takes, in words */
    const char *help;
    bool ignored; /* an NCCL_ name that has no effect on Rondo */
};

/* The description is valid during the call only. */
typedef void setting_visitor(const struct setting_description *setting, void *context);

/*
 * Visits the settings that work, then the well-known NCCL_ names that are ignored, then any other
 * NCCL_ name that is set. It does not check values: settings_load does.
 */
rondo_status settings_describe(setting_visitor *visit, void *context);

/* Copies the NCCL_ settings of files into the environment, which is all that plugins read. */
void settings_export(void);
