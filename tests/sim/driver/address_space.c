/*
 * Device memory has the same address for kernels as for the program, so a protection key keeps the
 * CPU out of it: only a GPU's thread has the right to that key. A CPU without such keys lacks this
 * one check.
 */
#include "sim/driver/address_space.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

atomic_uint address_space_version;

static TAILQ_HEAD(, region) regions = TAILQ_HEAD_INITIALIZER(regions);
static int protection_key;
static struct sigaction earlier_action;

struct region *region_add(struct region region) {
    struct region *added = allocate(sizeof *added);
    *added = region;
    TAILQ_INSERT_HEAD(&regions, added, in_all);
    address_space_version++;
    return added;
}

void region_remove(struct region *region) {
    TAILQ_REMOVE(&regions, region, in_all);
    free(region);
    address_space_version++;
}

struct region *region_at(cu_address address) {
    struct region *region = TAILQ_FIRST(&regions);
    while (region && address - region->start >= region->bytes) {
        region = TAILQ_NEXT(region, in_all);
    }
    return region;
}

static const char *why_not_mapped(cu_context context, const struct region *region) {
    if (region->kind == MEMORY_VIRTUAL) {
        const bool has_access = region->ordinals_with_access >> context->ordinal & 1;
        return has_access ? NULL : "virtual memory to which it was given no access";
    }
    if (region->context == context) {
        return NULL;
    }
    if (region->kind != MEMORY_PLAIN) {
        return "memory that only another context has mapped";
    }
    const bool has_access = context->reachable_ordinals >> region->context->ordinal & 1;
    return has_access ? NULL : "another GPU's memory, with peer access off";
}

const char *why_out_of_reach(cu_context context, const struct region *region) {
    if (!region) {
        return "pageable memory, or none at all";
    }
    if (region->place == SIM_HOST_MEMORY) {
        return NULL;
    }
    if (region->place != context->gpu &&
        description->links[context->gpu][region->place] == SIM_LINK_DOWN) {
        return "memory behind a link that is down";
    }
    return why_not_mapped(context, region);
}

cu_result cuCtxEnablePeerAccess(cu_context peer, unsigned flags) {
    cu_context context;
    RETURN_IF_ERROR(context_current(&context));
    if (flags != 0 || !peer || peer == context) {
        return CU_ERROR_INVALID_VALUE;
    }
    if (!gpus_are_peers(context->gpu, peer->gpu)) {
        return CU_ERROR_PEER_ACCESS_UNSUPPORTED;
    }
    LOCK_DRIVER();
    if (context->reachable_ordinals >> peer->ordinal & 1) {
        return CU_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    }
    context->reachable_ordinals |= UINT64_C(1) << peer->ordinal;
    address_space_version++;
    return CU_SUCCESS;
}

/* ---- The CPU ---- */

/* Any other fault comes again, and then goes to the earlier handler. */
static void explain_fault(int signal_number, siginfo_t *fault, void *unused) {
    (void)unused;
    if (fault->si_code == SEGV_PKUERR) {
        sim_fail("the CPU touched device memory at %p", fault->si_addr);
    }
    sigaction(signal_number, &earlier_action, NULL);
}

__attribute__((constructor)) static void take_protection_key(void) {
    protection_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    const struct sigaction action = {.sa_sigaction = explain_fault,
                                     .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGSEGV, &action, &earlier_action);
}

void keep_cpu_out(void *memory, size_t bytes) {
    if (pkey_mprotect(memory, bytes, PROT_READ | PROT_WRITE, protection_key) != 0) {
        sim_fail("cannot protect device memory");
    }
}

void allow_device_memory(bool is_allowed) {
    if (protection_key >= 0) {
        pkey_set(protection_key, is_allowed ? 0 : PKEY_DISABLE_ACCESS);
    }
}
