/* Finds the files under a path. */
#include "rondo/analyze/folder/folder.h"

#include <errno.h>
#include <fts.h>
#include <stdio.h>

/* So worker10 follows worker9, which matters for files that name no rank. */
static int in_natural_order(const FTSENT **left, const FTSENT **right) {
    return strverscmp((*left)->fts_name, (*right)->fts_name);
}

static void add_file(struct analysis *analysis, const FTSENT *entry, bool is_named) {
    const struct stat *file = entry->fts_statp;
    ARRAY_ADD(&analysis->inputs, (struct input){.path = allocated(strdup(entry->fts_path)),
                                                .file = *file,
                                                .is_named = is_named});
}

/* Binary files that profilers keep beside their traces. */
static bool is_companion(const char *name) {
    const char *suffix = strrchr(name, '.');
    return starts_with(name, "events.out.tfevents.") ||
           (suffix && !advice_for_path(name) &&
            (strcmp(suffix, ".pb") == 0 || strcmp(suffix, ".ring") == 0));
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

/* ---- Files that are not to be read ---- */

static bool has_name(const struct names *names, const char *stem, size_t length, const char *end) {
    char *text = NULL;
    const int printed = asprintf(&text, "%.*s%s", (int)length, stem, end);
    const bool is_there = names_have(names, allocated(printed < 0 ? NULL : text));
    free(text);
    return is_there;
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static bool is_for_perfetto(const char *path) {
    return starts_with(base_name(path), "perfetto_trace.json");
}

/* Has every path, and the folder of each of XLA's own traces. */
static struct names list_paths(const struct analysis *analysis) {
    struct names paths = {0};
    FOR_EACH(input, &analysis->inputs) {
        names_add(&paths, input->path);
        if (strstr(base_name(input->path), ".trace.json")) {
            char *folder =
                allocated(strndup(input->path, (size_t)(base_name(input->path) - input->path)));
            names_add(&paths, folder);
            free(folder);
        }
    }
    return paths;
}

/* Says why, unless a trace with the same events is read in its place. */
static bool is_skipped(struct analysis *analysis, const struct names *paths,
                       const struct input *input) {
    const char *path = input->path;
    const size_t length = strlen(path);
    if (ends_with(path, ".xplane.pb") &&
        has_name(paths, path, length - strlen(".xplane.pb"), ".trace.json.gz")) {
        return true;
    }
    const char *advice = advice_for_path(path);
    if (advice) {
        add_message(input->is_named ? &analysis->errors : &analysis->warnings, "%s: %s%s", path,
                    input->is_named ? "" : "skipped: ", advice);
        return true;
    }
    if (has_name(paths, path, length, ".gz") ||
        (is_for_perfetto(path) && has_name(paths, path, (size_t)(base_name(path) - path), ""))) {
        add_message(&analysis->warnings, "%s: skipped: it is a copy of the trace beside it", path);
        return true;
    }
    return false;
}

/* A file may have been found by several paths. */
static void keep_each_once(struct analysis *analysis) {
    struct names files = {0};
    size_t kept = 0;
    FOR_EACH(input, &analysis->inputs) {
        char identity[48];
        snprintf(identity, sizeof identity, "%jx %jx", (uintmax_t)input->file.st_dev,
                 (uintmax_t)input->file.st_ino);
        const uint32_t first = names_add(&files, identity);
        if (first == kept) {
            analysis->inputs.items[kept++] = *input;
        } else {
            analysis->inputs.items[first].is_named |= input->is_named;
            input_free(input);
        }
    }
    analysis->inputs.count = kept;
    names_free(&files);
}

void choose_inputs(struct analysis *analysis) {
    keep_each_once(analysis);
    struct names paths = list_paths(analysis);
    size_t kept = 0;
    FOR_EACH(input, &analysis->inputs) {
        if (is_skipped(analysis, &paths, input)) {
            input_free(input);
        } else {
            analysis->input_bytes += (uint64_t)input->file.st_size;
            analysis->inputs.items[kept++] = *input;
        }
    }
    analysis->inputs.count = kept;
    names_free(&paths);
}
