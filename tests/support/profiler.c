#include "support/profiler.h"

#include "support/plugins.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    FEW = 3,
    MANY = 300000, /* floats, which make several messages */
    ROOT = 1
};

static int version;
static bool has_two_hosts;
static size_t padding; /* the most that a message may have */

void use_strict_profiler(int abi_version) {
    char path[64];
    snprintf(path, sizeof path, "tests/mocks/libnccl-profiler-strict%d.so", abi_version);
    setenv("NCCL_PROFILER_PLUGIN", in_build_folder(path), 1);
    version = abi_version;
}

struct seen *strict_profile(void) {
    void *library = dlopen(getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW | RTLD_NOLOAD);
    CHECK_THAT(library, "the plugin is not loaded");
    return dlsym(library, "seen");
}

const struct seen *finish_profile(struct rank *rank) {
    rank_synchronize(rank);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    CHECK_EQUAL(strict_profile()->finalized, 1);
    return strict_profile();
}

size_t count_seen(const struct seen *seen, int type) {
    size_t count = 0;
    for (size_t i = 0; i < seen->count; i++) {
        count += seen->events[i].type == type;
    }
    return count;
}

const struct seen_event *find_seen(const struct seen *seen, int type, const char *function,
                                   size_t skipped) {
    for (const struct seen_event *event = seen->events; event < seen->events + seen->count;
         event++) {
        if (event->type == type && (!function || strcmp(event->function, function) == 0) &&
            skipped-- == 0) {
            return event;
        }
    }
    test_fail(__FILE__, __LINE__, "too few events of type %d %s", type, function ? function : "");
}

const struct seen_event *find_child(const struct seen *seen, const struct seen_event *parent,
                                    int type, size_t skipped) {
    for (const struct seen_event *event = parent; event < seen->events + seen->count; event++) {
        if (event->type == type && event->parent == parent && skipped-- == 0) {
            return event;
        }
    }
    return NULL;
}

/* Between two ranks, each of these operations moves its whole buffer once in each direction. */
static void check_steps(const struct seen *seen, const struct seen_event *operation, int peer,
                        size_t sent, size_t received) {
    size_t links = 0;
    for (const struct seen_event *link; (link = find_child(seen, operation, SEEN_PROXY_OP, links));
         links++) {
        const size_t bytes = link->is_send ? sent : received;
        const size_t most = bytes + (size_t)link->step_count * padding;
        CHECK(link->peer == peer && bytes > 0);
        CHECK_EQUAL(link->child_count, link->step_count);
        CHECK_THAT(version < 4 || (link->bytes >= bytes && link->bytes <= most),
                   "steps moved %zu bytes of %zu", link->bytes, bytes);
    }
    CHECK_EQUAL(links, has_two_hosts ? (sent > 0) + (received > 0) : 0);
}

static void check_operation(const struct seen *seen, const struct seen_event *operation,
                            size_t count, const char *type) {
    CHECK_EQUAL(operation->count, count);
    CHECK(strcmp(operation->data_type, type) == 0);
    CHECK(operation->group && operation->group->type == SEEN_GROUP);
    const struct seen_event *kernel = find_child(seen, operation, SEEN_KERNEL, 0);
    CHECK_EQUAL(kernel != NULL, version >= 3);
    CHECK(!find_child(seen, operation, SEEN_KERNEL, 1));
    CHECK(version < 4 || (kernel && kernel->gpu_start > 0 && kernel->gpu_end > kernel->gpu_start));
}

static void make_calls(const struct rank *rank, char *input, char *output) {
    rondo_comm *comm = rank->comm;
    CHECK_OK(rondo_all_reduce(comm, input, output, FEW, RONDO_FLOAT32, RONDO_SUM, rank->stream));
    CHECK_OK(rondo_broadcast(comm, input, output, FEW, RONDO_INT16, ROOT, rank->stream));
    CHECK_OK(rondo_all_reduce(comm, input, output, MANY, RONDO_FLOAT32, RONDO_SUM, rank->stream));
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_send(comm, input, MANY, RONDO_FLOAT32, 1 - rank->rank, rank->stream));
    CHECK_OK(rondo_recv(comm, output, MANY, RONDO_FLOAT32, 1 - rank->rank, rank->stream));
    CHECK_OK(rondo_group_end());
    CHECK_OK(rondo_barrier(comm, rank->stream));
}

static void check_events(struct rank *rank) {
    const size_t bytes = MANY * sizeof(float);
    const int peer = 1 - rank->rank;
    char *input = workspace_take(&rank->workspace, bytes);
    char *output = workspace_take(&rank->workspace, bytes);
    make_calls(rank, input, output);
    const struct seen *seen = finish_profile(rank);

    CHECK(seen->comm_id != 0);
    CHECK(version < 4 || (seen->rank == rank->rank && seen->rank_count == 2 &&
                          seen->host_count == 1 + has_two_hosts));
    CHECK_EQUAL(count_seen(seen, SEEN_GROUP), 5);
    CHECK_EQUAL(count_seen(seen, SEEN_COLL), version == 1 ? 3 : 4); /* it lacks the barrier */
    CHECK_EQUAL(count_seen(seen, SEEN_P2P), 2);
    CHECK_EQUAL(count_seen(seen, SEEN_GROUP_API), version >= 5 ? 5 : 0);
    CHECK_EQUAL(count_seen(seen, SEEN_LAUNCH), version >= 5 && rank->stream ? 5 : 0);

    for (size_t i = 0; i < 2; i++) {
        const struct seen_event *sum = find_seen(seen, SEEN_COLL, "AllReduce", i);
        const size_t count = i == 0 ? FEW : MANY;
        check_operation(seen, sum, count, "ncclFloat32");
        CHECK(sum->number == i && sum->input == input && sum->output == output);
        check_steps(seen, sum, peer, count * sizeof(float), count * sizeof(float));
    }
    const struct seen_event *broadcast = find_seen(seen, SEEN_COLL, "Broadcast", 0);
    check_operation(seen, broadcast, FEW * sizeof(int16_t), "ncclInt8");
    CHECK(broadcast->number == 0 && broadcast->peer == ROOT);

    const struct seen_event *send = find_seen(seen, SEEN_P2P, "Send", 0);
    const struct seen_event *receive = find_seen(seen, SEEN_P2P, "Recv", 0);
    check_operation(seen, send, MANY, "ncclFloat32");
    check_operation(seen, receive, MANY, "ncclFloat32");
    CHECK(send->group == receive->group && send->group != broadcast->group);
    CHECK(send->peer == peer && receive->peer == peer);
    CHECK(send->input == input && receive->input == output);
    check_steps(seen, send, peer, bytes, 0);
    check_steps(seen, receive, peer, 0, bytes);
}

void check_profile(int abi_version, enum memory memory, bool is_across_hosts) {
    use_strict_profiler(abi_version);
    padding = memory_is_for_gpu(memory) ? 127 : 0;
    has_two_hosts = is_across_hosts;
    run_job(&(struct job){.size = 2,
                          .memory = memory,
                          .workspace_bytes = 4 << 20,
                          .hosts = is_across_hosts ? "01" : "00",
                          .body = check_events});
}
