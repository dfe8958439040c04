/* With whom a rank's memory is shared. */
#include "socket/local_socket.h"
#include "support/harness.h"
#include "transport/transport.h"
#include "util/system.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    RANKS = 2
};

/* No monitor runs here, so nobody has noticed the death. */
static void a_dead_ranks_name_earns_no_memory(void) {
    void *memory = mmap(NULL, peer_table_bytes(RANKS), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    peer_table_format(memory, RANKS, 1);
    const pid_t peer = fork();
    CHECK(peer >= 0);
    struct peer_table peers;
    CHECK(peer_table_open(&peers, memory, peer == 0, RANKS) == RONDO_OK);
    CHECK(peers_attach(&peers, "", RONDO_DEVICE_HOST) == RONDO_OK);
    if (peer == 0) {
        _exit(0);
    }
    CHECK(waitpid(peer, NULL, 0) == peer);

    struct links links = {0};
    CHECK(links_open(&links, &peers) == RONDO_OK);
    CHECK(random_bytes(&links.addresses[1], sizeof links.addresses[1]) == RONDO_OK);
    const struct local_address name = local_address_for(links.addresses[1].name);
    const int stranger = socket(AF_UNIX, SOCK_DGRAM, 0);
    CHECK(stranger >= 0 && bind(stranger, &name.any, name.length) == 0);

    struct shared_allocation allocation = {.number = 1, .bytes = 1};
    CHECK(memory_file_create("shared", allocation.bytes, &allocation.file) == RONDO_OK);
    CHECK(!links_share(&links, 1, &allocation));
    char byte;
    CHECK(recv(stranger, &byte, 1, MSG_DONTWAIT) < 0);
    links_close(&links);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_dead_ranks_name_earns_no_memory),
    };
    return RUN_CASES(cases, argc, argv);
}
