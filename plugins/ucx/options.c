/* NCCL's settings for RDMA, as UCX's. */
#include "ports.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

struct option {
    const char *nccl_name;
    const char *ucx_name;
    long automatic; /* NCCL's value for leaving the choice to the library */
    long highest;
    bool is_off_otherwise; /* NCCL takes any other number as 0 */
};

/* Which names ucp_config_modify takes for a transport varies among releases. These do not. */
static const struct option options[] = {
    {"NCCL_IB_PCI_RELAXED_ORDERING", "UCX_IB_PCI_RELAXED_ORDERING", 2, 2, true},
    {"NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX", -1, 255, false},
    {"NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", -1, 255, false},
    {"NCCL_IB_SL", "UCX_IB_SL", -1, 15, false},
};

int options_translate(void) {
    for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
        const struct option *option = &options[i];
        const char *text = getenv(option->nccl_name);
        if (!text || !*text) {
            continue;
        }
        /* As in NCCL, what follows the number does not matter. */
        char *end = NULL;
        long value = strtol(text, &end, 0);
        const bool is_in_range =
            value == option->automatic || (value >= 0 && value <= option->highest);
        if (end == text || (!is_in_range && !option->is_off_otherwise)) {
            report(NET_LOG_WARN, "ignoring %s: it is \"%s\", but it takes 0 to %ld",
                   option->nccl_name, text, option->highest);
            continue;
        }
        value = is_in_range ? value : 0;
        char decimal[24];
        snprintf(decimal, sizeof decimal, "%ld", value);
        if (value != option->automatic && setenv(option->ucx_name, decimal, 0) != 0) {
            return refuse(NET_SYSTEM_ERROR, "out of memory for %s", option->ucx_name);
        }
    }
    return NET_SUCCESS;
}
