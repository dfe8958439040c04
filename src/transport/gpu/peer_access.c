#include "transport/gpu/peer_access.h"

#include "bootstrap/all_gather.h"
#include "topology/nvlink.h"
#include "util/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

/* ---- Causes ---- */

static const char cure_for_writes[] =
    "An IOMMU, or ACS on a PCI switch, is the usual reason: boot with iommu=pt and turn ACS off, "
    "or set NCCL_P2P_DISABLE=1 to skip the test";

static const struct {
    const char *text;
    const char *cure;
} explanations[HOST_CAUSE_COUNT] = {
    [HOST_CAUSE_NONE] = {"", NULL},
    [HOST_CAUSE_WRITES_LOST] = {"a test's writes from one GPU did not arrive at the other",
                                cure_for_writes},
    [HOST_CAUSE_WRITES_STUCK] = {"a test's writes from one GPU to the other did not end in time",
                                 cure_for_writes},
    [HOST_CAUSE_NOT_MAPPED] = {"the driver would not map one rank's memory for the other",
                               "Let each process use all of the job's GPUs, in its container and "
                               "its device cgroup, and do not use MIG; or set NCCL_P2P_DISABLE=1"},
    [HOST_CAUSE_UNSUPPORTED] = {"the driver offers no peer access between the GPUs", NULL},
    [HOST_CAUSE_UNSUPPORTED_OVER_NVLINK] =
        {"the driver offers no peer access between the GPUs, although NVLink joins them",
         "Check `nvidia-smi topo -p2p w`, and that the fabric manager runs if there are switches"},
    [HOST_CAUSE_DISTANCE_UNKNOWN] =
        {"NCCL_P2P_LEVEL limits the distance between the GPUs, and NVML does not tell it",
         "Make libnvidia-ml.so.1 and all of the job's GPUs available, or unset NCCL_P2P_LEVEL"},
    [HOST_CAUSE_BEYOND_DEFAULT_LEVEL] =
        {"the path between the GPUs crosses a CPU, which NCCL_P2P_LEVEL forbids by default", NULL},
    [HOST_CAUSE_BEYOND_LEVEL] = {"the GPUs are further apart than NCCL_P2P_LEVEL allows", NULL},
    [HOST_CAUSE_LINKS_DOWN] = {"every NVLink between the GPUs is down",
                               "Check `nvidia-smi nvlink --status`, and reset the GPUs"},
    [HOST_CAUSE_DISABLED] = {"NCCL_P2P_DISABLE=1 or NCCL_P2P_LEVEL=LOC forbids peer access", NULL}};

const char *host_cause_text(enum host_cause cause) {
    return explanations[cause].text;
}

const char *host_cause_cure(enum host_cause cause) {
    return explanations[cause].cure;
}

/* ---- Earlier tests ---- */

struct tested_pair {
    cu_uuid own;
    cu_uuid theirs;
    enum host_cause cause;
    TAILQ_ENTRY(tested_pair) in_all;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, tested_pair) tested_pairs = TAILQ_HEAD_INITIALIZER(tested_pairs);

static bool is_same_gpu(const cu_uuid *one, const cu_uuid *other) {
    return memcmp(one, other, sizeof *one) == 0;
}

static const struct gpu_identity *own_gpu(const struct peer_access *access) {
    return &access->gpus[access->peers->local_index];
}

/* An entry never changes or goes, so it may be read without the lock. */
static const struct tested_pair *earlier_test(const struct peer_access *access, int peer) {
    pthread_mutex_lock(&lock);
    const struct tested_pair *pair;
    TAILQ_FOREACH(pair, &tested_pairs, in_all) {
        if (is_same_gpu(&pair->own, &own_gpu(access)->uuid) &&
            is_same_gpu(&pair->theirs, &access->gpus[peer].uuid)) {
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    return pair;
}

bool peer_access_needs_test(const struct peer_access *access, int peer) {
    if (!peer_access_holds(access, peer) || access->paths[peer] == GPU_PATH_SAME_GPU) {
        return false;
    }
    /* Another thread's test may have failed since the plan was made. */
    const struct tested_pair *test = earlier_test(access, peer);
    return !test || test->cause != HOST_CAUSE_NONE;
}

/* Writes that did not end in time get another chance, as the GPU may have been stopped. */
void peer_access_remember(const struct peer_access *access) {
    for (int peer = 0; peer < access->peers->local_count; peer++) {
        const bool is_new_failure =
            access->causes[peer] == HOST_CAUSE_WRITES_LOST && !earlier_test(access, peer);
        if (!is_new_failure && !peer_access_needs_test(access, peer)) {
            continue;
        }
        struct tested_pair *pair = malloc(sizeof *pair);
        if (!pair) {
            return; /* the pair is then tested again */
        }
        *pair = (struct tested_pair){.own = own_gpu(access)->uuid,
                                     .theirs = access->gpus[peer].uuid,
                                     .cause = access->causes[peer]};
        pthread_mutex_lock(&lock);
        TAILQ_INSERT_HEAD(&tested_pairs, pair, in_all);
        pthread_mutex_unlock(&lock);
    }
}

/* ---- The plan ---- */

static bool cpu_is_amd(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

static int count_gpus(const struct peer_access *access) {
    int count = 0;
    for (int peer = 0; peer < access->peers->local_count; peer++) {
        int first = 0;
        while (!is_same_gpu(&access->gpus[first].uuid, &access->gpus[peer].uuid)) {
            first++;
        }
        count += first == peer;
    }
    return count;
}

/* NCCL's: nothing that crosses a CPU, unless that is AMD's and joins only two GPUs. */
static enum p2p_level default_level(const struct peer_access *access) {
    return cpu_is_amd() && count_gpus(access) <= 2 ? P2P_LEVEL_SYS : P2P_LEVEL_PXB;
}

/* Where nobody has set a limit, a pair at an unknown distance is left to the test. */
static enum host_cause check_level(const struct peer_access *access, enum p2p_level level,
                                   enum pci_distance distance) {
    static const enum p2p_level needed[] = {[PCI_ONE_SWITCH] = P2P_LEVEL_PIX,
                                            [PCI_SWITCHES] = P2P_LEVEL_PXB,
                                            [PCI_ONE_NUMA_NODE] = P2P_LEVEL_PHB,
                                            [PCI_NUMA_NODES] = P2P_LEVEL_SYS};
    if (distance == PCI_DISTANCE_UNKNOWN) {
        const bool is_limited = level != P2P_LEVEL_DEFAULT && level != P2P_LEVEL_SYS;
        return is_limited ? HOST_CAUSE_DISTANCE_UNKNOWN : HOST_CAUSE_NONE;
    }
    if (level == P2P_LEVEL_DEFAULT) {
        const bool is_beyond = needed[distance] > default_level(access);
        return is_beyond ? HOST_CAUSE_BEYOND_DEFAULT_LEVEL : HOST_CAUSE_NONE;
    }
    return needed[distance] > level ? HOST_CAUSE_BEYOND_LEVEL : HOST_CAUSE_NONE;
}

/* CUDA can be asked only of a GPU that this process sees, though it may map another's memory. */
static bool cuda_denies_access(int ordinal, const cu_uuid *peer) {
    int count = 0;
    cuda.device_count(&count);
    for (int other = 0; other < count; other++) {
        cu_uuid uuid;
        if (cuda.device_uuid(&uuid, other) == CU_SUCCESS && is_same_gpu(&uuid, peer)) {
            int can_access = 0;
            return cuda.can_access_peer(&can_access, ordinal, other) != CU_SUCCESS || !can_access;
        }
    }
    return false;
}

/* Of a peer on another GPU. */
static enum host_cause find_cause(const struct peer_access *access, int peer, enum p2p_level level,
                                  int ordinal) {
    const struct pci_address own = own_gpu(access)->address;
    const struct gpu_identity *theirs = &access->gpus[peer];
    const bool has_nvlink = access->paths[peer] == GPU_PATH_NVLINK;
    if (!has_nvlink) {
        const enum host_cause cause =
            check_level(access, level, pci_distance_between(own, theirs->address));
        if (cause != HOST_CAUSE_NONE) {
            return cause;
        }
    }
    if (nvml_denies_peer_access(own, theirs->address) ||
        cuda_denies_access(ordinal, &theirs->uuid)) {
        return has_nvlink ? HOST_CAUSE_UNSUPPORTED_OVER_NVLINK : HOST_CAUSE_UNSUPPORTED;
    }
    const struct tested_pair *test = earlier_test(access, peer);
    return test ? test->cause : HOST_CAUSE_NONE;
}

_Static_assert(sizeof(struct gpu_links) <= ALL_GATHER_BYTES, "a GPU's links fit an all-gather");

/* Each rank asks NVML only of its own links, since that takes dozens of calls to the driver. */
static rondo_status plan_pairs(struct peer_access *access, enum p2p_level level, int ordinal) {
    const struct gpu_peers *peers = access->peers;
    const struct gpu_links own =
        count_gpus(access) > 1 ? nvlink_read(own_gpu(access)->address) : (struct gpu_links){0};
    RETURN_IF_FAILED(all_gather_run(peers->peer_table, access->deadline, &own, sizeof own));
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (is_same_gpu(&own_gpu(access)->uuid, &access->gpus[peer].uuid)) {
            continue;
        }
        struct gpu_links theirs;
        gpu_peers_read(peers, peer, &theirs, sizeof theirs);
        const enum gpu_route route = nvlink_path(&own, &theirs).route;
        const bool has_nvlink = route == GPU_ROUTE_NVLINK || route == GPU_ROUTE_NVSWITCH;
        access->paths[peer] = has_nvlink ? GPU_PATH_NVLINK : GPU_PATH_PCIE;
        /* The driver chooses the route to memory, so a dead one is avoided by mapping nothing. */
        access->causes[peer] = route == GPU_ROUTE_DOWN ? HOST_CAUSE_LINKS_DOWN
                                                       : find_cause(access, peer, level, ordinal);
    }
    return RONDO_OK;
}

rondo_status peer_access_plan(struct peer_access *access, const struct gpu_peers *peers,
                              struct deadline *deadline, const struct settings *settings,
                              int ordinal) {
    *access = (struct peer_access){.peers = peers, .deadline = deadline};
    struct gpu_identity own;
    RETURN_IF_CUDA_FAILED(cuda.device_uuid(&own.uuid, ordinal));
    RETURN_IF_FAILED(pci_address_of_gpu(ordinal, &own.address));
    RETURN_IF_FAILED(all_gather_run(peers->peer_table, deadline, &own, sizeof own));
    for (int peer = 0; peer < peers->local_count; peer++) {
        gpu_peers_read(peers, peer, &access->gpus[peer], sizeof own);
        access->paths[peer] = GPU_PATH_SAME_GPU;
        /* As in NCCL, memory on a rank's own GPU is no peer's. */
        const bool is_peer = memcmp(&access->gpus[peer].uuid, &own.uuid, sizeof own.uuid) != 0 ||
                             (peers->acts_as_a_gpu_each && peer != peers->local_index);
        if (peers->forbids_peer_memory && is_peer) {
            access->causes[peer] = HOST_CAUSE_DISABLED;
        }
    }
    /* Another host may have several GPUs, and all ranks take part in each all-gather. */
    if (!peers->forbids_peer_memory && (peers->has_proxy || count_gpus(access) > 1)) {
        RETURN_IF_FAILED(plan_pairs(access, settings->p2p_level, ordinal));
    }
    return peer_access_agree(access);
}

/* ---- Agreement ---- */

struct findings {
    uint8_t paths[GPU_MAX_RANKS];
    uint8_t causes[GPU_MAX_RANKS];
};

static struct findings findings_of(const struct gpu_peers *peers, int peer) {
    struct findings findings;
    gpu_peers_read(peers, peer, &findings, sizeof findings);
    return findings;
}

rondo_status peer_access_agree(struct peer_access *access) {
    const struct gpu_peers *peers = access->peers;
    struct findings own = {0};
    for (int peer = 0; peer < peers->local_count; peer++) {
        own.paths[peer] = (uint8_t)access->paths[peer];
        own.causes[peer] = (uint8_t)access->causes[peer];
    }
    RETURN_IF_FAILED(all_gather_run(peers->peer_table, access->deadline, &own, sizeof own));
    access->is_universal = true;
    for (int peer = 0; peer < peers->local_count; peer++) {
        const struct findings theirs = findings_of(peers, peer);
        for (int other = 0; other < peers->local_count; other++) {
            access->is_universal &= theirs.causes[other] == HOST_CAUSE_NONE;
        }
        access->causes[peer] = MAX(own.causes[peer], theirs.causes[peers->local_index]);
        access->paths[peer] = MAX(own.paths[peer], theirs.paths[peers->local_index]);
        if (access->causes[peer] != HOST_CAUSE_NONE) {
            access->paths[peer] = GPU_PATH_HOST;
        }
    }
    return RONDO_OK;
}

/* ---- The report ---- */

/* The pairs that have one cause, and the first of them. */
struct affected_pairs {
    int count;
    int lower;
    int higher;
};

static void log_cause(const struct peer_access *access, enum host_cause cause,
                      struct affected_pairs pairs) {
    char others[48] = "";
    if (pairs.count > 1) {
        snprintf(others, sizeof others, " and %d more pair%s", pairs.count - 1,
                 pairs.count > 2 ? "s" : "");
    }
    const char *cure = host_cause_cure(cause);
    const int *ranks = access->peers->local_ranks;
    log_once(cure ? LOG_WARN : LOG_INFO,
             "ranks %d and %d (GPUs %s and %s)%s exchange data through host memory, because %s%s%s",
             ranks[pairs.lower], ranks[pairs.higher],
             pci_address_text(access->gpus[pairs.lower].address).string,
             pci_address_text(access->gpus[pairs.higher].address).string, others,
             host_cause_text(cause), cure ? ". " : "", cure ? cure : "");
}

void peer_access_report(const struct peer_access *access) {
    const struct gpu_peers *peers = access->peers;
    if (peers->local_index != 0 || access->is_universal) {
        return;
    }
    struct affected_pairs affected[HOST_CAUSE_COUNT] = {0};
    for (int lower = 0; lower < peers->local_count; lower++) {
        const struct findings of_lower = findings_of(peers, lower);
        for (int higher = lower + 1; higher < peers->local_count; higher++) {
            const struct findings of_higher = findings_of(peers, higher);
            const int cause = MAX(of_lower.causes[higher], of_higher.causes[lower]);
            if (affected[cause].count++ == 0) {
                affected[cause].lower = lower;
                affected[cause].higher = higher;
            }
        }
    }
    for (int cause = HOST_CAUSE_NONE + 1; cause < HOST_CAUSE_COUNT; cause++) {
        if (affected[cause].count > 0) {
            log_cause(access, cause, affected[cause]);
        }
    }
}
