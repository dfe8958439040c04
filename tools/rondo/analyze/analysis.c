#include "rondo/analyze/analysis.h"

#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/hangs/hangs.h"
#include "util/util.h"

#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

struct pool {
    struct analysis *analysis;
    const struct request *request;
    atomic_size_t next_input; /* each input has one reader, and joining publishes its results */
};

static void *read_inputs(void *argument) {
    struct pool *pool = argument;
    for (size_t i; (i = pool->next_input++) < pool->analysis->inputs.count;) {
        input_read(&pool->analysis->inputs.items[i], pool->request);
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

static bool has_steps(const struct analysis *analysis) {
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->steps.count > 0) {
            return true;
        }
    }
    return false;
}

bool analysis_run(struct analysis *analysis, const struct request *request) {
    choose_inputs(analysis);
    if (analysis->errors.count > 0) {
        return false;
    }
    progress_bar_start("Reading", analysis->input_bytes);
    read_on_all_cores(&(struct pool){analysis, request, 0});
    progress_bar_stop();
    /* What the readers freed lies in their own arenas, which this thread does not use. */
    malloc_trim(0);
    FOR_EACH(input, &analysis->inputs) {
        gather(analysis, input);
    }
    const bool has_dumps = find_hangs(analysis);
    if (analysis->errors.count == 0 && analysis->ranks.count == 0 && !has_dumps) {
        add_message(&analysis->errors, "no trace was found");
    }
    number_ranks(analysis);
    if (analysis->errors.count == 0 && analysis->ranks.count > 0 && !has_steps(analysis)) {
        add_message(&analysis->errors, "the traces have none of the steps that --steps names");
    }
    for (int i = 0; i < SCENARIO_COUNT; i++) {
        analysis->step_times[i] = UNKNOWN;
    }
    if (analysis->errors.count > 0 || analysis->ranks.count == 0) {
        return analysis->errors.count == 0;
    }
    compare_ranks(analysis);
    add_totals(analysis);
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
    FOR_EACH(group, &analysis->groups) {
        ARRAY_FREE(&group->ranks);
        ARRAY_FREE(&group->kinds);
    }
    FOR_EACH(straggler, &analysis->stragglers) {
        ARRAY_FREE(&straggler->reasons);
    }
    FOR_EACH(late, &analysis->late_arrivals) {
        ARRAY_FREE(&late->reasons);
    }
    FOR_EACH(stage, &analysis->heavy_stages) {
        ARRAY_FREE(&stage->ranks);
    }
    ARRAY_FREE(&analysis->heavy_stages);
    ARRAY_FREE(&analysis->groups);
    ARRAY_FREE(&analysis->stragglers);
    ARRAY_FREE(&analysis->late_arrivals);
    ARRAY_FREE(&analysis->slow_links);
    ARRAY_FREE(&analysis->slow_hosts);
    ARRAY_FREE(&analysis->doubts.uncompared);
    hangs_free(&analysis->hangs);
    messages_free(&analysis->findings);
    messages_free(&analysis->warnings);
    messages_free(&analysis->errors);
}
