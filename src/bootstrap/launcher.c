#include "bootstrap/launcher.h"

#include "base/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SLURM_FIRST_PORT = 20000, /* below the ports that the kernel hands out */
    SLURM_PORTS = 10000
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

/* Gives the name of what said so, or NULL if nothing does. */
static rondo_status find_root(const struct settings *settings, struct text *root,
                              const char **origin) {
    const char *nodes = variable("SLURM_STEP_NODELIST");
    int port = 0;
    *origin = NULL;
    if (settings->root[0] || settings->comm_id[0]) {
        *origin = settings->root[0] ? "RONDO_ROOT" : "NCCL_COMM_ID";
        text_add(root, "%s", settings->root[0] ? settings->root : settings->comm_id);
    } else if (variable("MASTER_ADDR")) {
        *origin = "MASTER_ADDR with MASTER_PORT + 1";
        RETURN_IF_FAILED(read_number("MASTER_PORT", &port));
        text_add(root, "%s:%ld", variable("MASTER_ADDR"), port + 1L);
    } else if (nodes) {
        *origin = "SLURM_STEP_NODELIST";
        int job = 0;
        int step = 0;
        RETURN_IF_FAILED(read_number("SLURM_JOB_ID", &job));
        RETURN_IF_FAILED(read_number("SLURM_STEP_ID", &step));
        port = SLURM_FIRST_PORT + (int)((job * 17L + step) % SLURM_PORTS);
        add_first_node(nodes, root);
        text_add(root, ":%d", settings->ports.first ? settings->ports.first : port);
    }
    return RONDO_OK;
}

static void agree_on_id(const struct settings *settings, const struct launcher *launcher,
                        const struct contact *root, struct unique_id *id) {
    struct text words = {0};
    text_add(&words, "%s\n%u", settings->secret, root->port);
    bool has_job_id = false;
    for (size_t i = 0; launcher && i < COUNT_OF(launcher->job); i++) {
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
    struct contact root = {0};
    if (*rank_count > 1 && settings->network && (acts_as_several || !is_on_one_host(launcher))) {
        struct text address = {0};
        const char *origin;
        RETURN_IF_FAILED(find_root(settings, &address, &origin));
        if (origin) {
            RETURN_IF_FAILED(contact_resolve(address.string, origin, settings, &root));
        } else if (!is_on_one_host(launcher)) {
            return fail(RONDO_ERROR_ARGUMENT,
                        "the job is on several hosts: set RONDO_ROOT to host:port, where host is "
                        "rank 0's and port is free there");
        }
    }
    agree_on_id(settings, launcher, &root, id);
    return RONDO_OK;
}

rondo_status launcher_read_comm_id(const struct settings *settings, struct unique_id *id) {
    struct contact root;
    RETURN_IF_FAILED(contact_resolve(settings->comm_id, "NCCL_COMM_ID", settings, &root));
    agree_on_id(settings, NULL, &root, id);
    return RONDO_OK;
}
