#include "support/process.h"

#include "support/harness.h"

#include <glob.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    LINE_BYTES = 4352
};

#ifdef __SANITIZE_THREAD__
/* By default it sleeps for a second at each exit, and some tests start hundreds of processes. */
__attribute__((visibility("default"))) const char *__tsan_default_options(void);
const char *__tsan_default_options(void) {
    return "atexit_sleep_ms=0";
}
#endif

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool read_first_line(const char *path, char *line) {
    FILE *file = fopen(path, "re");
    if (!file) {
        return false;
    }
    const bool was_read = fgets(line, LINE_BYTES, file);
    fclose(file);
    return was_read;
}

int count_descriptors(void) {
    glob_t found;
    CHECK(glob("/proc/self/fd/*", 0, NULL, &found) == 0);
    const int count = (int)found.gl_pathc;
    globfree(&found);
    return count;
}

/* How often the threads of that name have gone to sleep. */
static long count_sleeps(const char *name, bool *one_is_asleep) {
    glob_t found;
    CHECK(glob("/proc/self/task/*/status", 0, NULL, &found) == 0);
    long sleeps = 0;
    *one_is_asleep = false;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        FILE *file = fopen(found.gl_pathv[i], "re");
        char line[LINE_BYTES];
        const bool is_wanted = file && fgets(line, sizeof line, file) && strstr(line, name);
        while (is_wanted && fgets(line, sizeof line, file)) {
            *one_is_asleep |= starts_with(line, "State:") && strstr(line, "sleeping");
            if (starts_with(line, "voluntary_ctxt_switches:")) {
                sleeps += strtol(strchr(line, ':') + 1, NULL, 10);
            }
        }
        if (file) {
            fclose(file);
        }
    }
    globfree(&found);
    return sleeps;
}

long count_library_sleeps(void) {
    bool one_is_asleep;
    return count_sleeps("rondo", &one_is_asleep);
}

bool thread_stays_asleep(const char *name) {
    bool was_asleep;
    bool is_asleep;
    const long before = count_sleeps(name, &was_asleep);
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
    return count_sleeps(name, &is_asleep) == before && was_asleep && is_asleep;
}

int count_threads_named(const char *start) {
    glob_t found;
    CHECK(glob("/proc/self/task/*/comm", 0, NULL, &found) == 0);
    int count = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char name[LINE_BYTES];
        count += read_first_line(found.gl_pathv[i], name) && starts_with(name, start);
    }
    globfree(&found);
    return count;
}

int count_library_threads(void) {
    return count_threads_named("rondo");
}

static size_t bytes_in_field(const char *line, const char *field) {
    return starts_with(line, field) ? strtoul(line + strlen(field), NULL, 10) << 10 : 0;
}

struct mappings find_mappings(const char *part) {
    FILE *file = fopen("/proc/self/smaps", "re");
    CHECK(file);
    struct mappings found = {0};
    bool is_wanted = false;
    char line[LINE_BYTES];
    while (fgets(line, sizeof line, file)) {
        const bool is_heading = line[strspn(line, "0123456789abcdef")] == '-';
        if (is_heading) {
            is_wanted = strstr(line, part);
            found.count += is_wanted;
        } else if (is_wanted) {
            found.resident_bytes += bytes_in_field(line, "Rss:");
            found.share_bytes += bytes_in_field(line, "Pss:");
        }
    }
    fclose(file);
    return found;
}

size_t heap_bytes(void) {
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

char state_of(int id) {
    char path[64];
    char line[LINE_BYTES];
    snprintf(path, sizeof path, "/proc/%d/task/%d/stat", id, id);
    CHECK(read_first_line(path, line));
    const char *end_of_name = strrchr(line, ')');
    CHECK(end_of_name);
    return end_of_name[2];
}
