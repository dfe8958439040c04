#include "clients/vllm.h"
#include "support/expect.h"
#include "support/gpu.h"

#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROLE_VARIABLE "VLLM_CLIENT_ROLE"
#define SOCKET_VARIABLE "VLLM_CLIENT_SOCKET"

void vllm_run_pair(char *const *arguments, int statuses[2]) {
    char name[64];
    snprintf(name, sizeof name, "rondo-vllm-client-%d", getpid());
    setenv(SOCKET_VARIABLE, name, 1);
    pid_t pids[2];
    for (enum role role = TRAINER; role <= SERVER; role++) {
        setenv(ROLE_VARIABLE, role == TRAINER ? "trainer" : "server", 1);
        CHECK(posix_spawn(&pids[role], "/proc/self/exe", NULL, NULL, arguments, environ) == 0);
    }
    unsetenv(ROLE_VARIABLE);
    for (int left = 2; left > 0; left--) {
        int status;
        const enum role role = wait(&status) == pids[TRAINER] ? TRAINER : SERVER;
        statuses[role] = status;
        /* The other may be waiting for a process that never came. */
        if (left == 2 && WIFEXITED(status) && WEXITSTATUS(status) != 0) {
            kill(pids[role == TRAINER ? SERVER : TRAINER], SIGKILL);
        }
    }
}

bool vllm_is_in_pair(void) {
    return getenv(ROLE_VARIABLE) != NULL;
}

static int open_socket(enum role role) {
    struct sockaddr_un address = {.sun_family = AF_UNIX}; /* abstract, since it begins with 0 */
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", getenv(SOCKET_VARIABLE));
    const struct sockaddr *generic = (const struct sockaddr *)&address;
    const int own = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    CHECK(own >= 0);
    if (role == SERVER) {
        CHECK_EVENTUALLY(connect(own, generic, sizeof address) == 0);
        return own;
    }
    CHECK(bind(own, generic, sizeof address) == 0 && listen(own, 1) == 0);
    const int accepted = accept(own, NULL, NULL);
    CHECK(accepted >= 0);
    close(own);
    return accepted;
}

static ncclUniqueId share_id(const struct vllm *vllm) {
    ncclUniqueId id;
    if (vllm->role == TRAINER) {
        CHECK_NCCL(ncclGetUniqueId(&id));
        CHECK_EQUAL(write(vllm->socket, &id, sizeof id), sizeof id);
    } else {
        CHECK_EQUAL(read(vllm->socket, &id, sizeof id), sizeof id);
    }
    return id;
}

static void warm_up(const struct vllm *vllm) {
    float *data = NULL;
    GPU(cuMemAlloc_v2, &data, 2 * sizeof *data);
    GPU(cuMemsetD8Async, data, 0, sizeof *data, vllm->compute_stream);
    CHECK_NCCL(
        ncclAllReduce(data, data + 1, 1, ncclFloat32, ncclSum, vllm->comm, vllm->compute_stream));
    GPU(cuStreamSynchronize, vllm->compute_stream);
    GPU(cuMemFree_v2, data);
}

struct vllm vllm_connect(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    gpu_enter(0);
    const char *role = getenv(ROLE_VARIABLE);
    struct vllm vllm = {.role = role && strcmp(role, "trainer") == 0 ? TRAINER : SERVER,
                        .compute_stream = gpu_stream_new(),
                        .buffer_streams = {gpu_stream_new(), gpu_stream_new()},
                        .unpack_stream = gpu_stream_new()};
    vllm.socket = open_socket(vllm.role);
    CHECK_NCCL(ncclCommInitRank(&vllm.comm, 2, share_id(&vllm), (int)vllm.role));
    warm_up(&vllm);
    return vllm;
}

void vllm_meet(const struct vllm *vllm) {
    char byte = 0;
    CHECK_THAT(send(vllm->socket, &byte, 1, MSG_NOSIGNAL) == 1 && read(vllm->socket, &byte, 1) == 1,
               "the other process has ended");
}

static void *abort_comm(void *comm) {
    gpu_enter(0);
    CHECK_NCCL(ncclCommAbort(comm));
    return NULL;
}

void vllm_disconnect(const struct vllm *vllm) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, abort_comm, vllm->comm) == 0);
    pthread_join(thread, NULL);
    close(vllm->socket);
}
