/* Finds communicators by their memory files, which every rank's process keeps open. */
#include "peers/segment.h"
#include "rondo/arguments.h"
#include "rondo/run/descendants.h"
#include "rondo/status/status.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SEGMENT_LINK "/memfd:" SEGMENT_FILE_NAME " (deleted)"

/* Gives the folder of the process's descriptors, or NULL and the reason. */
static DIR *open_descriptors(pid_t pid, const char **reason) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d", pid);
    struct stat facts;
    if (stat(path, &facts) != 0) {
        *reason = errno == ENOENT ? "there is no such process" : strerror(errno);
        return NULL;
    }
    if (facts.st_uid != geteuid()) {
        *reason = "it belongs to another user, and only that user may ask";
        return NULL;
    }
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *descriptors = opendir(path);
    if (!descriptors) {
        *reason = strerror(errno);
    }
    return descriptors;
}

/* -1 if the descriptor is anything but a communicator's memory. */
static int open_segment(DIR *descriptors, const char *number, struct stat *facts) {
    char link[sizeof SEGMENT_LINK + 1] = "";
    if (readlinkat(dirfd(descriptors), number, link, sizeof link - 1) < 0 ||
        strcmp(link, SEGMENT_LINK) != 0) {
        return -1;
    }
    /* By now the number may stand for something else, such as a pipe or a terminal. */
    const int file =
        openat(dirfd(descriptors), number, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (file >= 0 && (fstat(file, facts) != 0 || !S_ISREG(facts->st_mode))) {
        close(file);
        return -1;
    }
    return file;
}

/* The list is in the order of inodes, which is usually that of creation. NULL without memory. */
static struct comm_view *find_or_add(struct comm_view **place, int file, const struct stat *facts) {
    for (; *place && (*place)->inode <= facts->st_ino; place = &(*place)->next) {
        if ((*place)->inode == facts->st_ino && (*place)->device == facts->st_dev) {
            return *place;
        }
    }
    struct comm_view *view = malloc(sizeof *view);
    if (view) {
        *view = (struct comm_view){.device = facts->st_dev, .inode = facts->st_ino, .next = *place};
        view_read(view, file, (size_t)facts->st_size);
        *place = view;
    }
    return view;
}

static bool search_process(pid_t pid, pid_t wanted, struct comm_view **views) {
    const char *reason;
    DIR *descriptors = open_descriptors(pid, &reason);
    bool has_memory = true;
    for (const struct dirent *entry; descriptors && has_memory && (entry = readdir(descriptors));) {
        struct stat facts;
        const int file = open_segment(descriptors, entry->d_name, &facts);
        if (file < 0) {
            continue;
        }
        struct comm_view *view = find_or_add(views, file, &facts);
        close(file);
        if (!view) {
            complain("out of memory");
            has_memory = false;
        } else if (!view->is_shown && !view->is_hidden) {
            view->is_shown = wanted == 0 || pid == wanted || descends_from(pid, wanted);
        }
    }
    if (descriptors) {
        closedir(descriptors);
    }
    return has_memory;
}

static bool may_ask_about(pid_t pid) {
    const char *reason;
    DIR *descriptors = open_descriptors(pid, &reason);
    if (!descriptors) {
        complain("cannot look at process %d: %s", pid, reason);
        return false;
    }
    closedir(descriptors);
    return true;
}

bool views_find(pid_t pid, struct comm_view **views) {
    if (pid != 0 && !may_ask_about(pid)) {
        return false;
    }
    DIR *processes = opendir("/proc");
    if (!processes) {
        complain("cannot read /proc: %s", strerror(errno));
        return false;
    }
    bool is_fine = true;
    for (const struct dirent *entry; is_fine && (entry = readdir(processes));) {
        const pid_t found = (pid_t)strtol(entry->d_name, NULL, 10);
        is_fine = found <= 0 || search_process(found, pid, views);
    }
    closedir(processes);
    return is_fine;
}

static void dump_traces_of(pid_t pid, struct trace_tally *tally) {
    const char *reason;
    DIR *descriptors = open_descriptors(pid, &reason);
    if (!descriptors) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        char path[PATH_MAX] = "";
        if (readlinkat(dirfd(descriptors), entry->d_name, path, sizeof path - 1) > 0) {
            traces_dump(path, tally);
        }
    }
    closedir(descriptors);
}

struct trace_tally traces_find_and_dump(pid_t pid) {
    struct trace_tally tally = {0};
    DIR *processes = opendir("/proc");
    if (!processes) {
        return tally;
    }
    for (const struct dirent *entry; (entry = readdir(processes));) {
        const pid_t found = (pid_t)strtol(entry->d_name, NULL, 10);
        if (found > 0 && (pid == 0 || found == pid || descends_from(found, pid))) {
            dump_traces_of(found, &tally);
        }
    }
    closedir(processes);
    return tally;
}

void views_free(struct comm_view *views) {
    while (views) {
        struct comm_view *next = views->next;
        free(views->peers.entries);
        free(views->ranks);
        free(views);
        views = next;
    }
}
