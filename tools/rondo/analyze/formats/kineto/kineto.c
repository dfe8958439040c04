/* PyTorch's profiler, in the spellings of 2021 and of today. */
#include "rondo/analyze/formats/kineto/kineto.h"

#include "util/util.h"

struct kineto {
    struct markers markers;
    struct kernels kernels;
    struct seen_groups groups;
    struct thread_spans annotations;
    struct host_work host; /* it counts only if there turn out to be no kernels */
    struct calls entries;  /* likewise: the operators through which collectives are called */
    int64_t gloo_spans;
    int64_t nccl_spans;
    int64_t gpu; /* tells that of the latest kernel; 0 before the first */
    bool has_several_gpus;
};

static struct call call_of(struct kineto *kineto, struct reading *reading,
                           const struct event *event) {
    return (struct call){.span = thread_span_of(reading, event),
                         .traits = kineto_traits(&kineto->groups, event)};
}

static void add_host_collective(struct kineto *kineto, struct call call, bool holds_thread) {
    if (!kineto->kernels.has_work) {
        ARRAY_ADD(&kineto->host.collectives, (struct host_collective){call, holds_thread});
        ARRAY_ADD(&kineto->entries, call);
    }
}

/* Takes a span of the host that the user has named as communication. */
static bool take_claim(struct kineto *kineto, struct reading *reading, const struct event *event) {
    if (!matches_pattern(reading->patterns, event->name)) {
        return false;
    }
    const struct call call = call_of(kineto, reading, event);
    ARRAY_ADD(&kineto->kernels.claims, call);
    add_host_collective(kineto, call, true);
    return true;
}

static bool is_of_other_backend(const char *name) {
    const bool has_prefix =
        starts_with(name, "mpi:") || starts_with(name, "ucc:") || starts_with(name, "ccl:");
    return has_prefix && !strstr(name, "::");
}

/* Takes a span that a backend made for a collective, or that describes one. */
static bool take_backend_span(struct kineto *kineto, struct reading *reading,
                              const struct event *event) {
    const char *name = event->name;
    const bool is_gloo = starts_with(name, "gloo:");
    const bool is_nccl = starts_with(name, "nccl:");
    /* With two colons, it is an operator that makes such a span. */
    const bool is_rondo = starts_with(name, "rondo:") && !starts_with(name, "rondo::");
    /* An older record has no arguments. It must not hide the span within it, which has. */
    const bool is_record =
        record_has(event->record, KINETO_COLLECTIVE) && strcmp(name, "record_param_comms") == 0;
    const bool only_launches = is_nccl || is_record || starts_with(name, "symm_mem::");
    if (!is_gloo && !is_rondo && !only_launches && !is_of_other_backend(name) &&
        !record_has(event->record, KINETO_COLLECTIVE)) {
        return false;
    }
    kineto->gloo_spans += is_gloo;
    kineto->nccl_spans += is_nccl;
    const struct call call = call_of(kineto, reading, event);
    if (!is_gloo) {
        ARRAY_ADD(&kineto->kernels.calls, call);
    }
    if (matches_pattern(reading->patterns, name)) {
        ARRAY_ADD(&kineto->kernels.claims, call);
    } else if (only_launches) {
        return true;
    }
    /* Gloo's collectives have threads of their own. */
    const bool is_operator = is_cat(event, "cpu_op") && !is_rondo;
    add_host_collective(kineto, call, is_gloo ? call.traits.kind < COLLECTIVE_COUNT : is_operator);
    return true;
}

static bool is_entry(const char *name) {
    return starts_with(name, "c10d::") || starts_with(name, "_c10d_functional") ||
           starts_with(name, "c10d_functional::") || strcmp(name, "record_param_comms") == 0 ||
           starts_with(name, "rondo::");
}

/* In 2021, annotations had the category of operators. */
static bool is_annotation(const struct event *event) {
    return is_cat(event, "user_annotation") || starts_with(event->name, "enumerate(Data") ||
           starts_with(event->name, "Optimizer.") ||
           starts_with(event->name, "DistributedDataParallel.");
}

static void take_host_span(struct kineto *kineto, struct reading *reading,
                           const struct event *event) {
    static const char step_prefix[] = "ProfilerStep#";
    if (starts_with(event->name, step_prefix)) {
        const char *label = reading_keep(reading, event->name + strlen(step_prefix));
        ARRAY_ADD(&kineto->markers, (struct marker){event->time, label});
        return;
    }
    if (take_backend_span(kineto, reading, event) || take_claim(kineto, reading, event)) {
        return;
    }
    if (is_annotation(event)) {
        ARRAY_ADD(&kineto->annotations, thread_span_of(reading, event));
    } else if (!kineto->kernels.has_work) {
        const struct thread_span span = thread_span_of(reading, event);
        ARRAY_ADD(&kineto->host.operators, span);
        if (is_entry(event->name)) {
            ARRAY_ADD(&kineto->entries, (struct call){.span = span});
        }
    }
}

static void take_kernel(struct kineto *kineto, struct reading *reading, const struct event *event) {
    const int64_t gpu = add_times(record_count(event->record, FIELD_PID), 2);
    kineto->has_several_gpus |= kineto->gpu != 0 && gpu != kineto->gpu;
    kineto->gpu = gpu;
    if (record_has(event->record, KINETO_COLLECTIVE) || is_cat(event, "collective_comm")) {
        const struct traits traits = kineto_traits(&kineto->groups, event);
        kernels_add(&kineto->kernels, reading, event, KINETO_CORRELATION, &traits);
    } else {
        kernels_add(&kineto->kernels, reading, event, KINETO_CORRELATION, NULL);
    }
}

static bool is_copy(const struct event *event) {
    return is_cat(event, "gpu_memcpy") || is_cat(event, "gpu_memset") || is_cat(event, "Memcpy") ||
           is_cat(event, "Memset");
}

static bool is_launch(const struct event *event) {
    const char *suffix = strrchr(event->cat, '_');
    return is_cat(event, "Runtime") ||
           (suffix && (strcmp(suffix, "_runtime") == 0 || strcmp(suffix, "_driver") == 0));
}

static bool is_not_work(const struct event *event) {
    static const char *const cats[] = {"cuda_sync", "cuda_event", "overhead", "Trace",
                                       "gpu_user_annotation"};
    for (size_t i = 0; i < COUNT_OF(cats); i++) {
        if (is_cat(event, cats[i])) {
            return true;
        }
    }
    return false;
}

static bool take(void *state, struct reading *reading, const struct event *event) {
    struct kineto *kineto = state;
    if (event->ph != 'X') {
        return false;
    }
    if (is_cat(event, "cpu_op") || is_cat(event, "user_annotation") || is_cat(event, "Operator")) {
        take_host_span(kineto, reading, event);
    } else if (is_launch(event)) {
        launches_add(&kineto->kernels.launches, event, KINETO_CORRELATION);
        take_claim(kineto, reading, event);
    } else if (is_cat(event, "python_function")) {
        take_claim(kineto, reading, event);
    } else if (is_not_work(event)) {
        return true;
    } else if (is_cat(event, "kernel") || is_cat(event, "Kernel") ||
               is_cat(event, "collective_comm") || record_has(event->record, KINETO_COLLECTIVE)) {
        take_kernel(kineto, reading, event);
    } else if (is_copy(event)) {
        kernels_add_copy(&kineto->kernels, reading, event, KINETO_CORRELATION);
    } else {
        return false;
    }
    return true;
}

/* A span that launches work stands for that work. One that launches none does the work itself. */
static void place_device_work(struct kineto *kineto, struct reading *reading, struct rank *rank) {
    ARRAY_FREE(&kineto->host.operators);
    kineto->kernels.claims_copies = true;
    kernels_place(&kineto->kernels, reading, rank);
    int64_t left_out = kineto->gloo_spans;
    FOR_EACH(claim, &kineto->kernels.claims) {
        if (!claim->has_launched) {
            rank_add_thread_span(rank, &claim->span, ROLE_HOST_COMMUNICATION, &claim->traits);
            left_out -= starts_with(claim->span.name, "gloo:");
        }
    }
    if (kineto->has_several_gpus) {
        add_message(
            &reading->trace->warnings,
            "it holds kernels of several GPUs, which count as one, so overlap is overstated");
    }
    warn_of(reading, "only kernels count in a GPU trace; Gloo operations left out", left_out);
}

static void place_host_work(struct kineto *kineto, struct reading *reading, struct rank *rank) {
    FOR_EACH(call, &kineto->kernels.calls) {
        if (!starts_with(call->span.name, "rondo:")) {
            ARRAY_ADD(&kineto->entries, *call);
        }
    }
    kineto_place_host_work(&kineto->host, &kineto->entries, rank);
    if (kineto->nccl_spans > 0) {
        add_message(
            &reading->trace->warnings,
            "it has NCCL calls but no kernels: record with ProfilerActivity.CUDA to see them");
    }
}

static void finish(void *state, struct reading *reading) {
    struct kineto *kineto = state;
    const struct document *document = &reading->document;
    const bool has_kernels = kineto->kernels.has_work;
    struct rank *rank = reading_add_rank(reading, record_count(&document->distributed, HEADER_RANK),
                                         &kineto->markers, !has_kernels);
    rank->job_size = as_rank(record_count(&document->distributed, HEADER_WORLD_SIZE));
    if (record_has(&document->header, HEADER_HOST_NAME)) {
        rank->host = reading_keep(reading, record_text(&document->header, HEADER_HOST_NAME));
    }
    if (has_kernels) {
        place_device_work(kineto, reading, rank);
    } else {
        place_host_work(kineto, reading, rank);
    }
    FOR_EACH(annotation, &kineto->annotations) {
        rank_add_thread_span(rank, annotation, ROLE_ANNOTATION, NULL);
    }
    kineto_settle_groups(&kineto->groups, reading, rank);
    /* Gloo's spans begin when a thread takes up the work. */
    if (!has_kernels && kineto->gloo_spans == 0) {
        rank_leave_out_queueing(rank);
    }
}

static void release(void *state) {
    struct kineto *kineto = state;
    ARRAY_FREE(&kineto->markers);
    ARRAY_FREE(&kineto->annotations);
    ARRAY_FREE(&kineto->host.operators);
    ARRAY_FREE(&kineto->host.collectives);
    ARRAY_FREE(&kineto->entries);
    ARRAY_FREE(&kineto->groups.key);
    names_free(&kineto->groups.keys);
    kernels_free(&kineto->kernels);
}

const struct format kineto_format = {.name = "kineto",
                                     .clock = CLOCK_OF_HOST,
                                     .state_bytes = sizeof(struct kineto),
                                     .take = take,
                                     .finish = finish,
                                     .release = release};
