#include "rondo/run/variables.h"

#include "rondo/arguments.h"
#include "util/system.h"

#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

void variable_set(const char *name, const char *format, ...) {
    char *value = NULL;
    va_list values;
    va_start(values, format);
    if (vasprintf(&value, format, values) < 0 || setenv(name, value, 1) != 0) {
        die(EXIT_FAILURE, "cannot set %s: %s", name, strerror(errno));
    }
    va_end(values);
    free(value);
}

bool variable_is_set(const char *name) {
    const char *value = getenv(name);
    return value && *value;
}

/* Free on every interface, since that is where PyTorch's store listens. */
static int free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t length = sizeof address;
    const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0 || bind(probe, (struct sockaddr *)&address, length) != 0 ||
        getsockname(probe, (struct sockaddr *)&address, &length) != 0) {
        die(EXIT_FAILURE, "cannot find a free port: %s", strerror(errno));
    }
    close(probe);
    return ntohs(address.sin_port);
}

void variables_set_for_job(int rank_count) {
    variable_set("WORLD_SIZE", "%d", rank_count);
    variable_set("LOCAL_WORLD_SIZE", "%d", rank_count);
    variable_set("ROLE_WORLD_SIZE", "%d", rank_count);
    variable_set("ROLE_NAME", "default");
    variable_set("GROUP_RANK", "0");
    variable_set("GROUP_WORLD_SIZE", "1");
    variable_set("MASTER_ADDR", "127.0.0.1");
    variable_set("TORCHELASTIC_RESTART_COUNT", "0");
    variable_set("TORCHELASTIC_MAX_RESTARTS", "0");
    variable_set("TORCHELASTIC_RUN_ID", "none");
    variable_set("TORCHELASTIC_USE_AGENT_STORE", "False");
    if (!variable_is_set("TORCH_NCCL_ASYNC_ERROR_HANDLING")) {
        variable_set("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    }
    if (rank_count > 1 && !variable_is_set("OMP_NUM_THREADS")) {
        variable_set("OMP_NUM_THREADS", "1");
    }
    if (!variable_is_set("RONDO_SECRET")) {
        uint64_t secret[2];
        if (random_bytes(secret, sizeof secret) != RONDO_OK) {
            exit(EXIT_FAILURE); /* the library has said why */
        }
        variable_set("RONDO_SECRET", "%016" PRIx64 "%016" PRIx64, secret[0], secret[1]);
    }
    if (!variable_is_set("MASTER_PORT")) {
        variable_set("MASTER_PORT", "%d", free_port());
    }
}

void variables_set_for_rank(int rank, int local_rank) {
    variable_set("RANK", "%d", rank);
    variable_set("ROLE_RANK", "%d", rank);
    variable_set("LOCAL_RANK", "%d", local_rank);
}

/*
 * JAX has no variables of its own for a rank or a count. It reads those of Open MPI 4, if the first
 * one here exists, and does not look at its value once it has the coordinator's address.
 */
void variables_set_for_jax_job(int rank_count) {
    variable_set("OMPI_MCA_orte_hnp_uri", "%s", "");
    unsetenv("OMPI_VERSION");
    variable_set("OMPI_COMM_WORLD_SIZE", "%d", rank_count);
    if (!variable_is_set("JAX_COORDINATOR_ADDRESS")) {
        variable_set("JAX_COORDINATOR_ADDRESS", "127.0.0.1:%d", free_port());
    }
}

void variables_set_for_jax_rank(int rank, int local_rank) {
    variable_set("OMPI_COMM_WORLD_RANK", "%d", rank);
    variable_set("OMPI_COMM_WORLD_LOCAL_RANK", "%d", local_rank);
}
