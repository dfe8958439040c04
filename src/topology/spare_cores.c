#include "topology/spare_cores.h"

#include "util/process.h"
#include "util/system.h"
#include "util/util.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum {
    WHOLE_CORE = 1000,
    /* Every count of ranks up to 16 divides it, so that their parts of a core add up exactly. */
    PARTS_OF_A_CORE = 720720
};

/* ---- The cgroup's quota ---- */

/* Gives 0 for "max" and -1, which are no limit, and for a file that is not there. */
static uint64_t read_number(const char *folder, const char *name, int position) {
    char path[PATH_MAX + NAME_MAX];
    char text[64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    file_read_start(path, text, sizeof text);
    const char *number = position == 0 ? text : text + strcspn(text, " ");
    const long long value = strtoll(number, NULL, 10);
    return value > 0 ? (uint64_t)value : 0;
}

static uint64_t read_quota(const char *folder, bool is_version_2) {
    const uint64_t time = read_number(folder, is_version_2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    if (time == 0) {
        return 0;
    }
    const uint64_t period = is_version_2 ? read_number(folder, "cpu.max", 1)
                                         : read_number(folder, "cpu.cfs_period_us", 0);
    return period > 0 ? divide_up(time * WHOLE_CORE, period) : 0;
}

/*
 * Keeps the smallest quota of a cgroup and its ancestors. A container may have its own cgroup
 * mounted as the top one, so that the lower folders are missing.
 */
static void find_quota(const char *root, const char *cgroup, bool is_version_2,
                       struct cpu_limits *limits) {
    char folder[PATH_MAX];
    const int top =
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, is_version_2 ? "" : "/cpu");
    snprintf(folder + top, sizeof folder - (size_t)top, "%s/", cgroup);
    for (char *slash; (slash = strrchr(folder + top, '/'));) {
        *slash = '\0';
        const uint64_t quota = read_quota(folder, is_version_2);
        struct stat facts;
        if (quota > 0 && (limits->quota == 0 || quota <= limits->quota) &&
            stat(folder, &facts) == 0) {
            limits->quota = quota;
            limits->cgroup = facts.st_ino;
        }
    }
}

static bool has_cpu_controller(char *controllers) {
    for (const char *name; (name = strsep(&controllers, ","));) {
        if (strcmp(name, "cpu") == 0) {
            return true;
        }
    }
    return false;
}

struct cpu_limits cpu_limits_find(const char *root) {
    struct cpu_limits limits = {.machine = process_machine()};
    if (sched_getaffinity(0, sizeof limits.cores, &limits.cores) != 0) {
        memset(&limits.cores, 0xff, sizeof limits.cores); /* there are more than the set holds */
    }
    char path[PATH_MAX];
    char text[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
    file_read_start(path, text, sizeof text);
    /* A line is NUMBER:CONTROLLERS:CGROUP. That of version 2 names no controller. */
    char *rest = text;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (!line) {
            continue;
        }
        const bool is_version_2 = controllers[0] == '\0';
        if (is_version_2 || has_cpu_controller(controllers)) {
            find_quota(root, line, is_version_2, &limits);
        }
    }
    return limits;
}

/* ---- A rank's share ---- */

int spare_cores_of(const struct cpu_limits *ranks, int rank_count, int rank) {
    const struct cpu_limits *own = &ranks[rank];
    int users[CPU_SETSIZE] = {0};
    uint64_t under_quota = 1;
    for (int other = 0; other < rank_count; other++) {
        if (other == rank || ranks[other].machine != own->machine) {
            continue;
        }
        under_quota += ranks[other].cgroup == own->cgroup;
        for (int core = 0; core < CPU_SETSIZE; core++) {
            users[core] += CPU_ISSET(core, &ranks[other].cores) != 0;
        }
    }
    size_t parts = 0;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (CPU_ISSET(core, &own->cores)) {
            parts += divide_up(PARTS_OF_A_CORE, (size_t)users[core] + 1);
        }
    }
    size_t share = parts / PARTS_OF_A_CORE;
    if (own->quota > 0) {
        share = min_size(share, own->quota / under_quota / WHOLE_CORE);
    }
    return max_int((int)share - 1, 0);
}
