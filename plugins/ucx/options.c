#include "options.h"

#include "report.h"

#include <stdio.h>
#include <stdlib.h>

struct option {
    const char *nccl_name;
    const char *ucx_name;
    long automatic; /* NCCL's value for leaving the choice to the library */
    long highest;
};

/* Which names ucp_config_modify takes for a transport varies among releases. These do not. */
static const struct option options[] = {
    {"NCCL_IB_PCI_RELAXED_ORDERING", "UCX_IB_PCI_RELAXED_ORDERING", 2, 2},
    {"NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX", -1, 255},
    {"NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", -1, 255},
    {"NCCL_IB_SL", "UCX_IB_SL", -1, 15},
};

int options_translate(void) {
    for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
        const struct option *option = &options[i];
        const char *text = getenv(option->nccl_name);
        if (!text || !*text) {
            continue;
        }
        char *end = NULL;
        const long value = strtol(text, &end, 0);
        if (*end || (value != option->automatic && (value < 0 || value > option->highest))) {
            return refuse(NET_INVALID_ARGUMENT, "%s is \"%s\", but it takes 0 to %ld",
                          option->nccl_name, text, option->highest);
        }
        char decimal[24];
        snprintf(decimal, sizeof decimal, "%ld", value);
        if (value != option->automatic && setenv(option->ucx_name, decimal, 0) != 0) {
            return refuse(NET_SYSTEM_ERROR, "out of memory for %s", option->ucx_name);
        }
    }
    return NET_SUCCESS;
}
