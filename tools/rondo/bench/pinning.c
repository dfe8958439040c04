#include "rondo/bench/pinning.h"

#include "rondo/bench/fatal.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A core is known by the first of its hardware threads. */
static int core_of(int cpu) {
    char text[96];
    snprintf(text, sizeof text, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    FILE *file = fopen(text, "re");
    if (!file) {
        return cpu;
    }
    const int core = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : cpu;
    fclose(file);
    return core;
}

void pinning_choose(struct options *options) {
    const int wanted = options_worker_count(options);
    cpu_set_t free_cpus;
    if (options->cpu_count || sched_getaffinity(0, sizeof free_cpus, &free_cpus) != 0 ||
        CPU_COUNT(&free_cpus) < wanted) {
        return;
    }
    while (options->cpu_count < wanted) {
        cpu_set_t taken_cores;
        CPU_ZERO(&taken_cores);
        for (int cpu = 0; cpu < CPU_SETSIZE && options->cpu_count < wanted; cpu++) {
            if (!CPU_ISSET(cpu, &free_cpus)) {
                continue;
            }
            const int core = core_of(cpu);
            if (!CPU_ISSET(core, &taken_cores)) {
                CPU_SET(core, &taken_cores);
                CPU_CLR(cpu, &free_cpus);
                options->cpus[options->cpu_count++] = cpu;
            }
        }
    }
}

void pinning_apply(const struct options *options, struct team *team) {
    if (!options->cpu_count) {
        return;
    }
    const int cpu = options->cpus[team->index];
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set) != 0) {
        fatal("cannot run on CPU %d: %s", cpu, strerror(errno));
    }
    int sharers = 0;
    for (int i = 0; i < options->cpu_count; i++) {
        sharers += options->cpus[i] == cpu;
    }
    team->has_own_cpu = sharers == 1;
}
