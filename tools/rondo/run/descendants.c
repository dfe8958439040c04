#include "rondo/run/descendants.h"

#include <dirent.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* 0 if the process is gone. */
static pid_t parent_of(pid_t pid) {
    char text[256];
    snprintf(text, sizeof text, "/proc/%ld/stat", (long)pid);
    FILE *file = fopen(text, "re");
    if (!file) {
        return 0;
    }
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    /* The fields are: pid (name) state parent. A name may hold any character. */
    const char *name_end = strrchr(text, ')');
    const size_t to_parent = strlen(") S ");
    if (!name_end || strlen(name_end) <= to_parent) {
        return 0;
    }
    return (pid_t)strtol(name_end + to_parent, NULL, 10);
}

bool descends_from(pid_t pid, pid_t ancestor) {
    while (pid > 1) {
        pid = parent_of(pid);
        if (pid == ancestor) {
            return true;
        }
    }
    return false;
}

/* A /proc mounted in another pid namespace would give numbers that mean other processes here. */
static bool proc_is_ours(void) {
    char self[32] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

int signal_descendants(int signal_number) {
    DIR *processes = proc_is_ours() ? opendir("/proc") : NULL;
    if (!processes) {
        return 0;
    }
    const pid_t self = getpid();
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (descends_from(pid, self) && kill(pid, signal_number) == 0) {
            count++;
        }
    }
    closedir(processes);
    return count;
}
