/* rondo-sim: runs a program on simulated GPUs. */
#include "rondo/arguments.h"
#include "sim/machine.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    EXIT_NOT_RUN = 127,
    EXIT_BY_SIGNAL = 128
};

static const char usage[] = "usage: rondo-sim [FLAGS] PROGRAM [ARGUMENT...]\n\n"
                            "Runs a program that finds simulated GPUs in place of the real ones.\n";

static const char *const link_names[] = {
    [SIM_NVLINK] = "nvlink", [SIM_PCIE] = "pcie", [SIM_NO_PEER_ACCESS] = "none"};

/* The GPUs that a flag has named in pairs. */
struct pairs {
    bool has[SIM_MOST_GPUS][SIM_MOST_GPUS];
};

static void parse_pair(const char *text, void *target) {
    const char *comma = strchr(text, ',');
    if (!comma) {
        die(EXIT_USAGE, "\"%s\" is not a pair of GPUs, such as 0,3", text);
    }
    char *first = allocated_or_die(strndup(text, (size_t)(comma - text)));
    const int one = integer_from("a GPU", first, 0, SIM_MOST_GPUS - 1);
    const int other = integer_from("a GPU", comma + 1, 0, SIM_MOST_GPUS - 1);
    free(first);
    ((struct pairs *)target)->has[one][other] = true;
}

/* Gives each pair the value in one of the description's tables, in both directions. */
static void set_pairs(uint8_t table[][SIM_MOST_GPUS], int gpus, const struct pairs *pairs,
                      uint8_t value) {
    for (int one = 0; one < SIM_MOST_GPUS; one++) {
        for (int other = 0; other < SIM_MOST_GPUS; other++) {
            if (!pairs->has[one][other]) {
                continue;
            }
            if (one == other || one >= gpus || other >= gpus) {
                die(EXIT_USAGE, "no link joins GPUs %d and %d, since a host has %d", one, other,
                    gpus);
            }
            table[one][other] = value;
            table[other][one] = value;
        }
    }
}

static struct sim_description parse_options(int argc, char **argv, bool *reports_traffic) {
    static struct pairs without_access;
    static struct pairs down;
    static struct pairs isolated;
    static struct pairs dropping;
    const char *pci_tree = NULL;
    struct sim_description description = sim_describe(2, SIM_NVLINK);
    int links = SIM_NVLINK;
    int seed = 0;
    const struct flag flags[] = {
        {0, "gpus", NUMBER("N", &description.gpus, 1, SIM_MOST_GPUS), "on each host (2)"},
        {0, "links", CHOICE("KIND", &links, link_names, 3), "between any two GPUs (nvlink)"},
        {0, "no-peer", CUSTOM("A,B", parse_pair, &without_access), "a pair without peer access"},
        {0, "down", CUSTOM("A,B", parse_pair, &down), "a pair whose NVLink is down"},
        {0, "isolated", CUSTOM("A,B", parse_pair, &isolated), "a pair that cannot map memory"},
        {0, "drops", CUSTOM("A,B", parse_pair, &dropping), "a pair whose writes are dropped"},
        {0, "pci-tree", TEXT("LIST", &pci_tree),
         "each GPU's NUMA node, host bridge and two switches (0000,0000)"},
        {0, "sms", NUMBER("N", &description.sms, 1, 256), "of each GPU (4)"},
        {0, "memory", SIZE(&description.memory_bytes), "of each GPU (4G)"},
        {0, "mps", SWITCH(&description.has_mps), "processes share a GPU's SMs, as under MPS"},
        {0, "delays", NUMBER("SEED", &seed, 1, INT_MAX), "delay and reorder work at random"},
        {0, "traffic", SWITCH(reports_traffic), "at the end, print what crossed each link"},
        {0}};
    parse_flags(argc, argv, usage, flags, BEFORE_OPERANDS);
    if (optind == argc) {
        die(EXIT_USAGE, "name a program to run");
    }
    description.delay_seed = (unsigned)seed;
    memset(description.links, links, sizeof description.links);
    set_pairs(description.links, description.gpus, &without_access, SIM_NO_PEER_ACCESS);
    set_pairs(description.links, description.gpus, &down, SIM_LINK_DOWN);
    set_pairs(description.links, description.gpus, &isolated, SIM_ISOLATED);
    set_pairs(description.writes, description.gpus, &dropping, SIM_WRITES_DROPPED);
    if (pci_tree && !sim_set_pci_tree(&description, pci_tree)) {
        die(EXIT_USAGE,
            "\"%s\" does not have four digits for each of %d GPUs, as 0000,1000 has for two",
            pci_tree, description.gpus);
    }
    return description;
}

static void print_row(int host, int gpu, int place) {
    const struct sim_traffic traffic = machine_traffic(host, gpu, place);
    char memory[16] = "host";
    if (place != SIM_HOST_MEMORY) {
        snprintf(memory, sizeof memory, "GPU %d", place);
    }
    if (traffic.bytes_read || traffic.bytes_written || traffic.polls) {
        fprintf(stderr, "%4d  %-7s %15" PRIu64 " %15" PRIu64 " %12" PRIu64 "\n", gpu, memory,
                traffic.bytes_read, traffic.bytes_written, traffic.polls);
    }
}

static void print_traffic(int gpus) {
    for (int host = 0; host < machine_host_count(); host++) {
        fprintf(stderr, "Host %s\n%4s  %-7s %15s %15s %12s\n", machine_host_name(host), "GPU",
                "memory", "bytes read", "bytes written", "polls");
        for (int gpu = 0; gpu < gpus; gpu++) {
            for (int place = 0; place < SIM_PLACES; place++) {
                print_row(host, gpu, place);
            }
        }
    }
}

static _Noreturn void become_program(char **command) {
    const char *others = getenv("LD_LIBRARY_PATH");
    char *path;
    if (asprintf(&path, "%s%s%s", SIM_LIBRARY_PATH, others ? ":" : "", others ? others : "") < 0) {
        die(EXIT_NOT_RUN, "out of memory");
    }
    setenv("LD_LIBRARY_PATH", path, 1);
    unsetenv("CUDA_VISIBLE_DEVICES"); /* which speaks of the real GPUs */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execvp(command[0], command);
    die(EXIT_NOT_RUN, "cannot run %s: %s", command[0], strerror(errno));
}

int main(int argc, char **argv) {
    bool reports_traffic = false;
    const struct sim_description description = parse_options(argc, argv, &reports_traffic);
    machine_create(&description);
    const pid_t program = fork();
    if (program == 0) {
        become_program(argv + optind);
    }
    int status;
    if (program < 0 || waitpid(program, &status, 0) < 0) {
        die(EXIT_NOT_RUN, "cannot run %s: %s", argv[optind], strerror(errno));
    }
    if (reports_traffic) {
        print_traffic(description.gpus);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_BY_SIGNAL + WTERMSIG(status);
}
