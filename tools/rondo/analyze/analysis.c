#include "rondo/analyze/analysis.h"

#include "rondo/analyze/figures.h"
#include "rondo/analyze/progress.h"
#include "rondo/analyze/read.h"
#include "util/util.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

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
    LIST(pthread_t) helpers = {0};
    const size_t wanted = min_size(usable_cores(), pool->analysis->inputs.count);
    for (pthread_t helper;
         helpers.count + 1 < wanted && pthread_create(&helper, NULL, read_inputs, pool) == 0;) {
        LIST_ADD(&helpers, helper);
    }
    read_inputs(pool);
    FOR_EACH(helper, &helpers) {
        pthread_join(*helper, NULL);
    }
    LIST_FREE(&helpers);
}

static void add_notes_of_file(struct notes *all, const char *path, const struct notes *notes) {
    FOR_EACH(text, notes) {
        note(all, "%s: %s", path, *text);
    }
}

static void gather(struct analysis *analysis, struct input *input) {
    FOR_EACH(trace, &input->traces) {
        add_notes_of_file(&analysis->warnings, input->path, &(*trace)->warnings);
    }
    add_notes_of_file(&analysis->warnings, input->path, &input->warnings);
    add_notes_of_file(&analysis->errors, input->path, &input->errors);
    FOR_EACH(rank, &input->ranks) {
        LIST_ADD(&analysis->ranks, *rank);
    }
    LIST_FREE(&input->ranks);
}

bool analysis_run(struct analysis *analysis, const struct patterns *patterns, bool keeps_spans) {
    if (analysis->errors.count > 0) {
        return false;
    }
    progress_start("Reading", analysis_bytes(analysis));
    read_on_all_cores(&(struct pool){analysis, patterns, keeps_spans, 0});
    progress_stop();
    FOR_EACH(input, &analysis->inputs) {
        gather(analysis, input);
    }
    if (analysis->errors.count == 0 && analysis->ranks.count == 0) {
        note(&analysis->errors, "no trace was found");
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

uint64_t analysis_bytes(const struct analysis *analysis) {
    uint64_t bytes = 0;
    FOR_EACH(input, &analysis->inputs) {
        bytes += (uint64_t)input->file.st_size;
    }
    return bytes;
}

void analysis_free(struct analysis *analysis) {
    FOR_EACH(rank, &analysis->ranks) {
        rank_free(rank);
    }
    FOR_EACH(input, &analysis->inputs) {
        input_free(input);
    }
    LIST_FREE(&analysis->ranks);
    LIST_FREE(&analysis->inputs);
    LIST_FREE(&analysis->bandwidths);
    LIST_FREE(&analysis->stragglers);
    notes_free(&analysis->findings);
    notes_free(&analysis->warnings);
    notes_free(&analysis->errors);
}
