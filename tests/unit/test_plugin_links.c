/* Links with buffers that kernels use, over the strict plugin. The test plays the GPU's proxy. */
#include "comm/comm.h"
#include "comm/extension.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/plugins.h"
#include "transport/plugin/gpudirect.h"

#include <stdlib.h>
#include <string.h>

enum {
    SLOT_BYTES = 16384 - LINK_HEADROOM,
    RING_BYTES = LINK_DEPTH * (LINK_HEADROOM + SLOT_BYTES),
    MESSAGES = 3 * LINK_DEPTH + 1,
    HEADER_BYTES = 32
};

static struct plugin_instance *instance;
static const struct transport *network;
static struct link_buffers buffers;
static struct link own_link;
static atomic_bool denies_buffers;
static bool only_receives;

static rondo_status find_buffers(void *owner, int peer, enum link_use use,
                                 const struct link_buffers **found) {
    const struct rank *rank = owner;
    CHECK(peer == 1 - rank->rank && use == LINK_FOR_TRANSFERS);
    *found = &buffers;
    return denies_buffers ? fail(RONDO_ERROR_CUDA, "the GPU is full") : RONDO_OK;
}

static void open_instance(int device, struct settings *settings) {
    const struct plugin *plugin;
    struct gpu_device gpu;
    CHECK_OK(settings_load(settings));
    CHECK_OK(gpu_device_find(RONDO_DEVICE_AUTO, settings, &gpu));
    CHECK_OK(plugin_choose(settings, gpu.context, &plugin));
    instance = plugin_instance_open(plugin, device, gpu.context, 1, &(struct text){0});
    CHECK(instance);
}

/* A host communicator finds the peer over TCP, and then gets the plugin's transport in its place.
 */
static void open_network(struct rank *rank) {
    const bool is_on_device = ((const char *)rank->argument)[rank->rank] == 'd';
    struct workspace *memory = &rank->workspace;
    workspace_free(memory);
    *memory = workspace_new(is_on_device ? MEMORY_DEVICE : MEMORY_PINNED, 2 * RING_BYTES + 4096);
    workspace_take(memory, 256); /* so that the buffers start within a page */
    buffers = (struct link_buffers){.outgoing = workspace_take(memory, RING_BYTES),
                                    .outgoing_bytes = RING_BYTES,
                                    .incoming = workspace_take(memory, RING_BYTES),
                                    .slot_bytes = SLOT_BYTES,
                                    .are_on_device = is_on_device};
    if (only_receives) {
        buffers.outgoing = NULL;
        buffers.outgoing_bytes = 0;
    }
    open_instance(rank->rank, &(struct settings){0});
    setenv("NCCL_NET", "Socket", 1);
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, 2, RONDO_DEVICE_HOST, NULL));
    rondo_comm *comm;
    CHECK_OK(comm_acquire(rank->comm, &comm));
    struct multi_host *remote = &comm->remote;
    network = &remote->network;
    transport_close(&remote->network);
    remote->plugin = instance;
    CHECK_OK(transport_open_network(&remote->network, &remote->overlay, remote->channel_wishes, 0,
                                    instance));
    transport_use_buffers(network, (struct buffer_source){find_buffers, rank});
    comm_release(comm);
    GPU(cuCtxSetCurrent, NULL); /* so that the transport has to set it */
    rank_barrier(rank);
}

static void connect_link(const struct rank *rank) {
    CHECK_OK(
        network->ops->connect(network->state, 1 - rank->rank, LINK_FOR_TRANSFERS, 0, &own_link));
}

static void close_network(struct rank *rank) {
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    gpu_enter(rank->rank);
}

static void copy(const struct rank *rank, void *to, const void *from, size_t bytes) {
    gpu_enter(rank->rank);
    if (bytes > 0) {
        workspace_copy(&rank->workspace, to, from, bytes);
    }
    GPU(cuCtxSetCurrent, NULL);
}

static uint32_t bytes_of(uint32_t number) {
    static const uint32_t sizes[] = {1000, SLOT_BYTES, 0, 1, 4097};
    return sizes[number % LENGTH(sizes)];
}

static char byte_of(int sender, uint32_t number, size_t offset) {
    return (char)((offset + (size_t)number * 7 + (size_t)sender * 100) % 251);
}

static void send_next(const struct rank *rank) {
    const uint32_t number = own_link.sent;
    char payload[SLOT_BYTES];
    for (size_t i = 0; i < bytes_of(number); i++) {
        payload[i] = byte_of(rank->rank, number, i);
    }
    char *slot = buffers.outgoing + (link_buffers_slot(&buffers, number) - buffers.incoming);
    copy(rank, slot, payload, bytes_of(number));
    link_next_message(&own_link)->address = slot;
    link_next_message(&own_link)->bytes = bytes_of(number);
    link_send(&own_link, PROTOCOL_ADDRESS, &(struct signature){.count = 5, .call = number});
}

static void take_next(const struct rank *rank) {
    const uint32_t number = own_link.taken;
    const struct link_message *message = link_peek(&own_link);
    CHECK(message->signature.count == 5 && message->signature.call == number);
    CHECK_EQUAL(message->bytes, bytes_of(number));
    CHECK(link_payload(&own_link, message) == link_buffers_slot(&buffers, number));
    CHECK_EQUAL(own_link.endpoint->finished_at[INCOMING][number % LINK_DEPTH] != 0,
                buffers.are_on_device);
    char payload[SLOT_BYTES];
    copy(rank, payload, message->address, message->bytes);
    for (size_t i = 0; i < message->bytes; i++) {
        CHECK_THAT(payload[i] == byte_of(1 - rank->rank, number, i), "message %u, byte %zu", number,
                   i);
    }
    link_take(&own_link);
}

/* Returns whether that many messages have been sent and taken. */
static bool advance(const struct rank *rank, uint32_t to_send, uint32_t to_take) {
    for (bool has_moved = true; has_moved;) {
        while (own_link.sent < to_send && link_has_room(&own_link)) {
            send_next(rank);
        }
        const enum flow pushed = endpoint_push(own_link.endpoint);
        const enum flow pulled = own_link.taken < to_take ? endpoint_pull(own_link.endpoint) : 0;
        CHECK_THAT(pushed != FLOW_FAILED && pulled != FLOW_FAILED, "%s", rondo_last_error());
        while (link_peek(&own_link)) {
            take_next(rank);
        }
        has_moved = pushed == FLOW_MOVED || pulled == FLOW_MOVED;
    }
    return own_link.sent == to_send && link_is_drained(&own_link) && own_link.taken == to_take;
}

/* `places` has d or h for each rank, whose buffers are then on its device or on the host. */
static void run_pair(void (*body)(struct rank *rank), const char *places) {
    run_job(&(struct job){.size = 2,
                          .hosts = "01",
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 4096,
                          .without_comm = true,
                          .argument = places,
                          .body = body});
}

/* ---- Framing and registration ---- */

static int messages_for_a_slot = 1;
static bool expects_dma_buffers = true;

static void exchange(struct rank *rank) {
    open_network(rank);
    connect_link(rank);
    CHECK_EVENTUALLY(advance(rank, MESSAGES, MESSAGES));
    int64_t bytes = 0;
    for (uint32_t number = 0; number < MESSAGES; number++) {
        bytes += bytes_of(number);
    }
    const struct nic_traffic traffic = strict_traffic(rank->rank);
    const int64_t device_bytes = buffers.are_on_device ? bytes : 0;
    CHECK_EQUAL(traffic.messages_sent, messages_for_a_slot * MESSAGES);
    CHECK_EQUAL(traffic.messages_received, messages_for_a_slot * MESSAGES);
    CHECK_EQUAL(traffic.bytes_sent, bytes + (int64_t)MESSAGES * HEADER_BYTES);
    CHECK_EQUAL(traffic.bytes_received, traffic.bytes_sent);
    CHECK_EQUAL(traffic.device_bytes_sent, device_bytes);
    CHECK_EQUAL(traffic.device_bytes_received, device_bytes);
    CHECK_EQUAL(traffic.device_bytes_flushed, device_bytes);
    CHECK_EQUAL(traffic.device_registrations, buffers.are_on_device ? DIRECTIONS : 0);
    if (gpu_is_simulated()) {
        CHECK_EQUAL(traffic.dma_buffer_registrations,
                    expects_dma_buffers ? traffic.device_registrations : 0);
    }
    CHECK_EQUAL(strict_traffic(1 - rank->rank).bytes_sent, 0);
    close_network(rank);
}

static void use_two_nics(int version) {
    use_gpudirect(version);
    setenv("STRICT_NET_DEVICES", "2", 1);
}

static void a_slot_in_device_memory_is_one_message(void) {
    for (int version = 5; version <= 12; version++) {
        use_two_nics(version);
        expects_dma_buffers = version >= 6;
        run_pair(exchange, "dd");
    }
}

static void without_grouped_receives_the_header_goes_apart(void) {
    messages_for_a_slot = 2;
    use_two_nics(12);
    setenv("STRICT_NET_UNGROUPED", "1", 1);
    run_pair(exchange, "dd");
    use_two_nics(4);
    expects_dma_buffers = false;
    run_pair(exchange, "dd");
}

static void pinned_slots_need_no_groups_and_meet_device_ones(void) {
    use_two_nics(12);
    setenv("STRICT_NET_GPU", "offer", 1);
    run_pair(exchange, "dh");
    setenv("STRICT_NET_UNGROUPED", "1", 1);
    run_pair(exchange, "hh");
}

static void without_a_dma_buffer_memory_is_registered_by_address(void) {
    use_two_nics(12);
    expects_dma_buffers = false;
    setenv("STRICT_NET_FAIL", "regMrDmaBuf", 1);
    run_pair(exchange, "dd");
    unsetenv("STRICT_NET_FAIL");
    setenv("SIM_NO_DMA_BUF", "1", 1);
    run_pair(exchange, "dd");
}

static void the_strict_plugin_can_copy_on_streams(void) {
    use_two_nics(12);
    setenv("STRICT_NET_STREAMS", "1", 1);
    run_pair(exchange, "dd");
}

/* ---- Ranks that are late, gone or in trouble ---- */

static void send_and_leave(struct rank *rank) {
    only_receives = rank->rank == 1;
    open_network(rank);
    if (rank->rank == 0) {
        connect_link(rank);
        CHECK_EVENTUALLY(advance(rank, LINK_DEPTH, 0));
        close_network(rank);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        const int64_t late = clock_now();
        connect_link(rank);
        CHECK_EVENTUALLY(advance(rank, 0, LINK_DEPTH));
        CHECK(own_link.endpoint->finished_at[INCOMING][LINK_DEPTH - 1] < late);
        CHECK_EQUAL(strict_traffic(1).device_registrations, 1);
        close_network(rank);
    }
}

static void a_ring_of_slots_arrives_before_the_receiver_uses_the_link(void) {
    use_two_nics(12);
    run_pair(send_and_leave, "dd");
    setenv("STRICT_NET_UNGROUPED", "1", 1);
    run_pair(send_and_leave, "dd");
}

static void fail_to_flush(struct rank *rank) {
    open_network(rank);
    connect_link(rank);
    if (rank->rank == 0) {
        CHECK_EVENTUALLY(advance(rank, 1, 0));
    } else {
        CHECK_EVENTUALLY(endpoint_pull(own_link.endpoint) == FLOW_FAILED);
        CHECK_CONTAINS(rondo_last_error(), "its iflush gave ncclSystemError");
        CHECK(!link_peek(&own_link));
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    gpu_enter(rank->rank);
}

static void a_message_whose_flush_fails_is_not_delivered(void) {
    use_two_nics(12);
    setenv("STRICT_NET_FAIL", "iflush", 1);
    run_pair(fail_to_flush, "dd");
}

static void send_to_a_full_gpu(struct rank *rank) {
    denies_buffers = rank->rank == 1;
    open_network(rank);
    if (rank->rank == 0) {
        connect_link(rank);
        send_next(rank);
        CHECK_EVENTUALLY(endpoint_push(own_link.endpoint) == FLOW_FAILED);
        CHECK_CONTAINS(rondo_last_error(), "rank 1");
    }
    rank_barrier(rank);
    close_network(rank);
}

static void a_receiver_without_buffers_fails_the_link(void) {
    use_two_nics(12);
    run_pair(send_to_a_full_gpu, "dd");
}

/* ---- NCCL_NET_GDR_LEVEL ---- */

static bool is_usable_at(const char *level, int ordinal) {
    struct settings settings;
    setenv("NCCL_NET_GDR_LEVEL", level, 1);
    CHECK_OK(settings_load(&settings));
    return gpudirect_is_usable(instance, &settings, ordinal);
}

/* In this tree the second NIC shares a switch with GPU 92, and the first is in the other package.
 */
static void the_level_limits_the_distance_to_the_nic(void) {
    const int on_bus_92 = 0x12;
    use_two_nics(12);
    setenv("HWLOC_XMLFILE", "tests/data/two_packages.xml", 1);
    if (count_gpus() <= on_bus_92 || !gpu_is_simulated() || machine_problem()) {
        test_skip("it needs hwloc, and 19 simulated GPUs");
    }
    gpu_enter(on_bus_92);
    open_instance(1, &(struct settings){0});
    CHECK(is_usable_at("", on_bus_92) && is_usable_at("PIX", on_bus_92));
    CHECK(!is_usable_at("LOC", on_bus_92) && !is_usable_at("0", on_bus_92));
    plugin_instance_close(instance);
    open_instance(0, &(struct settings){0});
    CHECK(!is_usable_at("", on_bus_92) && !is_usable_at("PHB", on_bus_92));
    CHECK(is_usable_at("SYS", on_bus_92) && is_usable_at("5", on_bus_92));
    setenv("SIM_NO_GPUDIRECT", "1", 1);
    CHECK(!is_usable_at("SYS", on_bus_92));
    plugin_instance_close(instance);

    CHECK_EQUAL(gpudirect_level_for((struct distance){SCOPE_PCI_SWITCH, 5}), P2P_LEVEL_PXB);
    CHECK_EQUAL(gpudirect_level_for((struct distance){SCOPE_HOST_BRIDGE, 3}), P2P_LEVEL_PHB);
    CHECK_EQUAL(gpudirect_level_for((struct distance){SCOPE_NUMA_NODE, 0}), P2P_LEVEL_PHB);
    CHECK_EQUAL(gpudirect_level_for((struct distance){SCOPE_PACKAGE, 0}), P2P_LEVEL_SYS);
}

static void a_plugin_for_host_memory_gets_no_other(void) {
    use_strict_plugin(12);
    const int ordinal = gpu_enter(0);
    open_instance(0, &(struct settings){0});
    CHECK(!is_usable_at("SYS", ordinal));
    plugin_instance_close(instance);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_slot_in_device_memory_is_one_message),
        CASE(without_grouped_receives_the_header_goes_apart),
        CASE(pinned_slots_need_no_groups_and_meet_device_ones),
        CASE(without_a_dma_buffer_memory_is_registered_by_address),
        CASE(the_strict_plugin_can_copy_on_streams),
        CASE(a_ring_of_slots_arrives_before_the_receiver_uses_the_link),
        CASE(a_message_whose_flush_fails_is_not_delivered),
        CASE(a_receiver_without_buffers_fails_the_link),
        CASE(the_level_limits_the_distance_to_the_nic),
        CASE(a_plugin_for_host_memory_gets_no_other),
    };
    return RUN_CASES(cases, argc, argv);
}
