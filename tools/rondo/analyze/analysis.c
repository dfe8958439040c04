#include "rondo/analyze/analysis.h"

#include "rondo/analyze/formats/format.h"
#include "util/util.h"

#include <errno.h>
#include <fts.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

/* ---- Finding the files ---- */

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

/* ---- Giving every rank a number of its own ---- */

static int by_number(const void *left, const void *right) {
    const struct rank *a = left;
    const struct rank *b = right;
    ORDER_BY(a->number, b->number);
    return strverscmp(a->trace->path, b->trace->path);
}

/* Every host counts its devices from 0, so a later file's follow an earlier one's. */
static void number_devices(struct analysis *analysis) {
    const struct trace *trace = NULL;
    int free_from = 0;
    int shift = 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (!rank->trace->format->numbers_devices) {
            continue;
        }
        if (rank->trace != trace) {
            trace = rank->trace;
            shift = rank->number < free_from ? free_from : 0;
            if (shift > 0) {
                add_message(
                    &analysis->warnings,
                    "%s: an earlier file has the same devices, so %d is added to these ranks",
                    trace->path, shift);
            }
        }
        rank->number = as_rank(rank->number + shift);
        free_from = rank->number < free_from ? free_from : rank->number + 1;
    }
}

static void number_the_rest(struct analysis *analysis) {
    const size_t count = analysis->ranks.count;
    bool *is_taken = allocated(calloc(count + 1, sizeof *is_taken));
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->number != UNKNOWN && (size_t)rank->number < count) {
            is_taken[rank->number] = true;
        }
    }
    int next = 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->number == UNKNOWN) {
            while (is_taken[next]) {
                next++;
            }
            rank->number = next++;
            add_message(&analysis->warnings, "%s: it names no rank, and is shown as rank %d",
                        rank->trace->path, rank->number);
        }
    }
    free(is_taken);
}

static void number_ranks(struct analysis *analysis) {
    number_devices(analysis);
    number_the_rest(analysis);
    ARRAY_SORT(&analysis->ranks, by_number);
    for (size_t i = 1; i < analysis->ranks.count; i++) {
        const struct rank *rank = &analysis->ranks.items[i];
        if (rank->number == rank[-1].number) {
            add_message(&analysis->errors,
                        "%s and %s both claim rank %d: name the files of one recording at a time",
                        rank[-1].trace->path, rank->trace->path, rank->number);
        }
    }
}

/* ---- Reading on all cores, and the stages after it ---- */

struct pool {
    struct analysis *analysis;
    const struct patterns *patterns;
    bool keeps_spans;
    atomic_size_t next_input; /* each input has one reader, and joining publishes its results */
};

static void *read_inputs(void *argument) {
    struct pool *pool = argument;
    for (size_t i; (i = pool->next_input++) < pool->analysis->inputs.count;) {
        input_read(&pool->analysis->inputs.items[i], pool->patterns, pool->keeps_spans);
    }
    return NULL;
}

static size_t usable_cores(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (size_t)CPU_COUNT(&allowed)
                                                               : CPU_SETSIZE;
}

static void read_on_all_cores(struct pool *pool) {
    ARRAY(pthread_t) threads = {0};
    const size_t wanted = min_size(usable_cores(), pool->analysis->inputs.count);
    for (pthread_t thread;
         threads.count + 1 < wanted && pthread_create(&thread, NULL, read_inputs, pool) == 0;) {
        ARRAY_ADD(&threads, thread);
    }
    read_inputs(pool);
    FOR_EACH(thread, &threads) {
        pthread_join(*thread, NULL);
    }
    ARRAY_FREE(&threads);
}

static void add_messages_of_file(struct messages *all, const char *path,
                                 const struct messages *messages) {
    FOR_EACH(text, messages) {
        add_message(all, "%s: %s", path, *text);
    }
}

static void gather(struct analysis *analysis, struct input *input) {
    FOR_EACH(trace, &input->traces) {
        add_messages_of_file(&analysis->warnings, input->path, &(*trace)->warnings);
    }
    add_messages_of_file(&analysis->warnings, input->path, &input->warnings);
    add_messages_of_file(&analysis->errors, input->path, &input->errors);
    FOR_EACH(rank, &input->ranks) {
        ARRAY_ADD(&analysis->ranks, *rank);
    }
    ARRAY_FREE(&input->ranks);
}

bool analysis_run(struct analysis *analysis, const struct patterns *patterns, bool keeps_spans) {
    if (analysis->errors.count > 0) {
        return false;
    }
    progress_bar_start("Reading", analysis->input_bytes);
    read_on_all_cores(&(struct pool){analysis, patterns, keeps_spans, 0});
    progress_bar_stop();
    FOR_EACH(input, &analysis->inputs) {
        gather(analysis, input);
    }
    if (analysis->errors.count == 0 && analysis->ranks.count == 0) {
        add_message(&analysis->errors, "no trace was found");
    }
    number_ranks(analysis);
    if (analysis->errors.count > 0) {
        return false;
    }
    compare_ranks(analysis);
    add_bandwidths(analysis);
    add_findings(analysis);
    return true;
}

void analysis_free(struct analysis *analysis) {
    FOR_EACH(rank, &analysis->ranks) {
        rank_free(rank);
    }
    FOR_EACH(input, &analysis->inputs) {
        input_free(input);
    }
    ARRAY_FREE(&analysis->ranks);
    ARRAY_FREE(&analysis->inputs);
    ARRAY_FREE(&analysis->bandwidths);
    ARRAY_FREE(&analysis->stragglers);
    messages_free(&analysis->findings);
    messages_free(&analysis->warnings);
    messages_free(&analysis->errors);
}
