#include "rondo/commands.h"

#include "rondo/arguments.h"
#include "trace/files.h"
#include "util/text.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>

static void announce(const char *path) {
    fputs("rondo: wrote ", stderr);
    print_for_terminal(stderr, path);
    fputc('\n', stderr);
}

static void convert(const char *path, bool if_ended, struct trace_tally *tally) {
    const enum ring_outcome outcome =
        files_is_ring(path) ? files_write_from(path, if_ended, announce) : RING_SKIPPED;
    tally->written += outcome == RING_WRITTEN;
    if (outcome == RING_FAILED || (outcome == RING_FOREIGN && if_ended)) {
        const char *reason =
            outcome == RING_FAILED ? strerror(errno) : "it is damaged, or another version wrote it";
        fputs("rondo: cannot make a trace from ", stderr);
        print_for_terminal(stderr, path);
        fprintf(stderr, ": %s\n", reason);
        tally->failed++;
    }
}

struct trace_tally traces_recover(const char *folder) {
    DIR *entries = opendir(folder);
    if (!entries) {
        complain("cannot read %s: %s", folder, strerror(errno));
        return (struct trace_tally){.failed = 1};
    }
    struct trace_tally tally = {0};
    for (const struct dirent *entry; (entry = readdir(entries));) {
        char path[PATH_MAX + sizeof entry->d_name];
        snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
        convert(path, true, &tally);
    }
    closedir(entries);
    return tally;
}

void traces_dump(const char *path, struct trace_tally *tally) {
    convert(path, false, tally);
}
