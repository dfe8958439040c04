/* Finds the rank, the rank count and the root in the variables of the job's launcher. */

#include "bootstrap/comm_id.h"
#include "util/util.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SLURM_FIRST_PORT = 20000, /* below the ports that the kernel hands out */
    SLURM_PORTS = 10000,
    /* For a port that the user did not choose. Its neighbours are often other jobs' MASTER_PORT. */
    SPARE_PORTS = 7,
    PORT_STEP = 101
};

struct launcher {
    const char *rank;
    const char *rank_count;
    const char *local_rank_count;
    const char *job[2]; /* the same on all of a job's ranks, and different in other jobs */
};

/* The innermost first: torchrun may be started by mpirun, and either within a Slurm job. */
static const struct launcher launchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID", "MASTER_PORT"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", NULL, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

static const char *variable(const char *name) {
    const char *value = name ? getenv(name) : NULL;
    return value && *value ? value : NULL;
}

static rondo_status read_number(const char *name, int *number) {
    const char *text = variable(name);
    char *end = NULL;
    const long value = text ? strtol(text, &end, 10) : -1;
    if (value < 0 || value > INT_MAX || *end) {
        return fail(RONDO_ERROR_ARGUMENT, "%s is \"%.100s\", but it takes a whole number", name,
                    text ? text : "");
    }
    *number = (int)value;
    return RONDO_OK;
}

static const struct launcher *find_launcher(void) {
    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
        if (variable(launchers[i].rank) && variable(launchers[i].rank_count)) {
            return &launchers[i];
        }
    }
    return NULL;
}

static bool says(const char *name, const char *value) {
    return variable(name) && strcmp(variable(name), value) == 0;
}

static bool is_on_one_host(const struct launcher *launcher) {
    if (variable(launcher->local_rank_count)) {
        return says(launcher->local_rank_count, variable(launcher->rank_count));
    }
    return variable("SLURM_STEP_NUM_NODES") ? says("SLURM_STEP_NUM_NODES", "1")
                                            : !variable("MASTER_ADDR");
}

static bool is_on_several_hosts(const struct launcher *launcher) {
    return (variable(launcher->local_rank_count) || variable("SLURM_STEP_NUM_NODES")) &&
           !is_on_one_host(launcher);
}

/* "gpu[07-09,12],login1" begins with gpu07. */
static void add_first_node(const char *list, struct text *text) {
    while (*list && *list != ',') {
        if (*list == '[') {
            const size_t digits = strcspn(++list, ",-]");
            text_add(text, "%.*s", (int)digits, list);
            list += strcspn(list, "]");
        } else {
            text_add(text, "%c", *list);
        }
        list += *list != '\0';
    }
}

static rondo_status find_root_beside_master(const struct settings *settings,
                                            struct address_list *root) {
    int port = 0;
    RETURN_IF_FAILED(read_number("MASTER_PORT", &port));
    struct text address = {0};
    text_add(&address, "%s:%ld", variable("MASTER_ADDR"), port + 1L);
    RETURN_IF_FAILED(
        address_list_resolve(address.string, "MASTER_ADDR with MASTER_PORT + 1", settings, root));
    root->spare_ports = SPARE_PORTS;
    root->port_step = PORT_STEP;
    return RONDO_OK;
}

static rondo_status find_root_on_first_node(const struct settings *settings,
                                            struct address_list *root) {
    int job = 0;
    int step = 0;
    RETURN_IF_FAILED(read_number("SLURM_JOB_ID", &job));
    RETURN_IF_FAILED(read_number("SLURM_STEP_ID", &step));
    const struct port_range allowed = settings->ports;
    const int port = SLURM_FIRST_PORT + (int)((job * 17L + step) % SLURM_PORTS);
    struct text address = {0};
    add_first_node(variable("SLURM_STEP_NODELIST"), &address);
    text_add(&address, ":%d", allowed.first ? allowed.first : port);
    RETURN_IF_FAILED(address_list_resolve(address.string, "SLURM_STEP_NODELIST", settings, root));
    const size_t spare = allowed.first ? (size_t)(allowed.last - allowed.first) : SPARE_PORTS;
    root->spare_ports = (uint8_t)min_size(spare, SPARE_PORTS);
    root->port_step = allowed.first ? 1 : PORT_STEP;
    return RONDO_OK;
}

/* Leaves the port at 0 if nothing says where it is. */
static rondo_status find_root(const struct settings *settings, bool takes_comm_id,
                              struct address_list *root) {
    if (settings->root[0]) {
        return address_list_resolve(settings->root, "RONDO_ROOT", settings, root);
    }
    if (!takes_comm_id && variable("MASTER_ADDR")) {
        return find_root_beside_master(settings, root);
    }
    if (!takes_comm_id && variable("SLURM_STEP_NODELIST")) {
        return find_root_on_first_node(settings, root);
    }
    return settings->comm_id[0]
               ? address_list_resolve(settings->comm_id, "NCCL_COMM_ID", settings, root)
               : RONDO_OK;
}

static void agree_on_id(const struct settings *settings, const struct launcher *launcher,
                        const struct address_list *root, struct unique_id *id) {
    struct text words = {0};
    text_add(&words, "%s\n%u", settings->secret, root->port);
    bool has_job_id = false;
    for (size_t i = 0; i < COUNT_OF(launcher->job); i++) {
        const char *value = variable(launcher->job[i]);
        has_job_id |= value != NULL;
        text_add(&words, "\n%.256s", value ? value : "");
    }
    /* MPICH names no job, but a host's ranks are children of one process. */
    if (root->port == 0 && !has_job_id && !settings->secret[0]) {
        text_add(&words, "\n%d", (int)getppid());
    }
    unique_id_agree(words.string, id);
    id->root = *root;
    id->spans_hosts = root->port != 0 && is_on_several_hosts(launcher);
}

rondo_status launcher_read(const struct settings *settings, int *rank, int *rank_count,
                           struct unique_id *id) {
    const struct launcher *launcher = find_launcher();
    *rank = 0;
    *rank_count = 1;
    if (!launcher) {
        return unique_id_create(id);
    }
    RETURN_IF_FAILED(read_number(launcher->rank, rank));
    RETURN_IF_FAILED(read_number(launcher->rank_count, rank_count));
    if (*rank >= *rank_count) {
        return fail(RONDO_ERROR_ARGUMENT, "%s is %d, but %s is %d", launcher->rank, *rank,
                    launcher->rank_count, *rank_count);
    }
    const bool acts_as_several = settings->root[0] || settings->host_id[0] || settings->shm_disable;
    const bool takes_comm_id = settings->comm_id[0] && !settings->root[0] && comm_id_is_unused();
    struct address_list root = {0};
    if (*rank_count > 1 && settings->network && (acts_as_several || !is_on_one_host(launcher))) {
        RETURN_IF_FAILED(find_root(settings, takes_comm_id, &root));
        if (root.port == 0 && !is_on_one_host(launcher)) {
            return fail(RONDO_ERROR_ARGUMENT,
                        "the job is on several hosts: set RONDO_ROOT to host:port, where host is "
                        "rank 0's and port is free there");
        }
    }
    agree_on_id(settings, launcher, &root, id);
    if (settings->secret[0] || (takes_comm_id && root.port != 0)) {
        return RONDO_OK;
    }
    id->proof = PROOF_UID;
    return root.port != 0 ? unique_id_lock_with_key(id) : RONDO_OK;
}
