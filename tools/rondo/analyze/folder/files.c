/* Finds the files under a path. */
#include "rondo/analyze/analysis.h"

#include <errno.h>
#include <fts.h>

/* So worker10 follows worker9, which matters for files that name no rank. */
static int in_natural_order(const FTSENT **left, const FTSENT **right) {
    return strverscmp((*left)->fts_name, (*right)->fts_name);
}

static void add_file(struct analysis *analysis, const FTSENT *entry, bool is_named) {
    const struct stat *file = entry->fts_statp;
    FOR_EACH(input, &analysis->inputs) {
        if (input->file.st_ino == file->st_ino && input->file.st_dev == file->st_dev) {
            input->is_named |= is_named;
            return;
        }
    }
    analysis->input_bytes += (uint64_t)file->st_size;
    ARRAY_ADD(&analysis->inputs, (struct input){.path = allocated(strdup(entry->fts_path)),
                                                .file = *file,
                                                .is_named = is_named});
}

/* Binary files that profilers keep beside their traces. */
static bool is_companion(const char *name) {
    const char *suffix = strrchr(name, '.');
    return suffix && (strcmp(suffix, ".pb") == 0 || strcmp(suffix, ".ring") == 0);
}

static void visit(struct analysis *analysis, FTS *walk, FTSENT *entry) {
    const bool is_named = entry->fts_level == FTS_ROOTLEVEL;
    const int type = entry->fts_info;
    if (!is_named && (entry->fts_name[0] == '.' || is_companion(entry->fts_name))) {
        fts_set(walk, entry, FTS_SKIP);
    } else if (type == FTS_F || (type == FTS_DEFAULT && is_named)) {
        add_file(analysis, entry, is_named);
    } else if (type == FTS_DNR || type == FTS_NS || type == FTS_ERR || type == FTS_SLNONE) {
        add_message(is_named ? &analysis->errors : &analysis->warnings, "%s: %s", entry->fts_path,
                    strerror(type == FTS_SLNONE ? ENOENT : entry->fts_errno));
    }
}

void analysis_add_path(struct analysis *analysis, const char *path) {
    char *roots[] = {(char *)(strcmp(path, "-") == 0 ? "/dev/stdin" : path), NULL};
    FTS *walk = fts_open(roots, FTS_LOGICAL | FTS_NOCHDIR, in_natural_order);
    if (!walk) {
        add_message(&analysis->errors, "'%s': %s", path, strerror(errno));
        return;
    }
    for (FTSENT *entry; (entry = fts_read(walk)) != NULL;) {
        visit(analysis, walk, entry);
    }
    fts_close(walk);
}
