/* PyTorch's profiler, in the spellings of 2021 and of today. */
#include "rondo/analyze/formats/format.h"
#include "util/util.h"

struct kineto {
    struct markers markers;
    struct kernels kernels;
    /* These two count only if there turn out to be no kernels. */
    struct spans operators;
    ARRAY(struct call) host_collectives;
    int64_t gloo_spans;
    int64_t nccl_spans;
    int64_t gpu; /* of the latest kernel */
    bool has_several_gpus;
};

/* From record_shapes: the first input's bytes. */
static int64_t input_bytes(const struct record *record) {
    int64_t count = record_has(record, KINETO_INPUT_DIMS) ? 1 : UNKNOWN;
    int64_t dimension = 0;
    for (const char *at = record_text(record, KINETO_INPUT_DIMS);
         (at = decimal_parse(at, 0, &dimension)) != NULL && *at == ' '; at++) {
        count = multiply_sizes(count, dimension);
    }
    char type[32] = "";
    const char *types = record_text(record, KINETO_INPUT_TYPE);
    const char *first = starts_with(types, "unsigned ") || starts_with(types, "signed ")
                            ? strchr(types, ' ') + 1
                            : types;
    memcpy(type, first, min_size(strcspn(first, " "), sizeof type - 1));
    return bytes_of(count, type);
}

static struct traits traits_of(const struct event *event) {
    const struct record *record = event->record;
    if (!record_has(record, KINETO_COLLECTIVE)) {
        struct traits traits = traits_of_name(event->name);
        traits.bytes = traits.kind == KIND_BARRIER ? UNKNOWN : input_bytes(record);
        traits.is_per_rank = traits.kind == KIND_ALL_GATHER || traits.kind == KIND_GATHER;
        return traits;
    }
    struct traits traits = traits_of_name(record_text(record, KINETO_COLLECTIVE));
    const int64_t in = record_count(record, KINETO_IN_COUNT);
    const int64_t out = record_count(record, KINETO_OUT_COUNT);
    traits.bytes = bytes_of(in > out ? in : out, record_text(record, KINETO_TYPE));
    traits.group_size = as_rank(record_count(record, KINETO_GROUP_SIZE));
    if (record_has(record, KINETO_GROUP_NAME) || record_has(record, KINETO_GROUP_RANKS)) {
        const char *ranks = record_text(record, KINETO_GROUP_RANKS);
        traits.group =
            hash_bytes(hash_text(record_text(record, KINETO_GROUP_NAME)), ranks, strlen(ranks));
    }
    return traits;
}

static struct call call_of(struct reading *reading, const struct event *event) {
    return (struct call){event->time, event_thread(event), reading_keep(reading, event->name),
                         traits_of(event)};
}

static void take_host_span(struct kineto *kineto, struct reading *reading,
                           const struct event *event) {
    static const char step_prefix[] = "ProfilerStep#";
    const char *name = event->name;
    if (starts_with(name, step_prefix)) {
        ARRAY_ADD(&kineto->markers,
                  (struct marker){event->time, reading_keep(reading, name + strlen(step_prefix))});
        return;
    }
    const bool is_gloo = starts_with(name, "gloo:");
    const bool is_rondo = starts_with(name, "rondo:");
    const bool is_nccl = starts_with(name, "nccl:");
    kineto->gloo_spans += is_gloo;
    kineto->nccl_spans += is_nccl;
    if (is_nccl || is_rondo || starts_with(name, "symm_mem::") ||
        record_has(event->record, KINETO_COLLECTIVE)) {
        ARRAY_ADD(&kineto->kernels.calls, call_of(reading, event));
    }
    if (kineto->kernels.kernels.count > 0) {
        return;
    }
    if (is_gloo || is_rondo || matches_pattern(reading->patterns, name)) {
        ARRAY_ADD(&kineto->host_collectives, call_of(reading, event));
    } else if (!starts_with(name, "enumerate(DataLoader)#") &&
               !starts_with(name, "enumerate(DataPipe)#")) {
        ARRAY_ADD(&kineto->operators, span_of(reading, event));
    }
}

static bool is_launch(const struct event *event) {
    const char *suffix = strrchr(event->cat, '_');
    return is_cat(event, "Runtime") ||
           (suffix && (strcmp(suffix, "_runtime") == 0 || strcmp(suffix, "_driver") == 0));
}

static bool is_not_work(const struct event *event) {
    static const char *const cats[] = {
        "python_function", "gpu_memcpy", "gpu_memset", "Memcpy", "Memset",
        "cuda_sync",       "cuda_event", "overhead",   "Trace",  "gpu_user_annotation"};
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
    } else if (is_cat(event, "kernel") || is_cat(event, "Kernel")) {
        const int64_t gpu = record_count(event->record, FIELD_PID);
        kineto->has_several_gpus |= kineto->kernels.kernels.count > 0 && gpu != kineto->gpu;
        kineto->gpu = gpu;
        const bool has_traits = record_has(event->record, KINETO_COLLECTIVE);
        const struct traits traits = has_traits ? traits_of(event) : (struct traits){0};
        kernels_add(&kineto->kernels, reading, event, KINETO_CORRELATION,
                    has_traits ? &traits : NULL);
    } else if (is_launch(event)) {
        launches_add(&kineto->kernels.launches, event, KINETO_CORRELATION);
    } else {
        return is_not_work(event);
    }
    return true;
}

static void place_host_spans(const struct kineto *kineto, struct rank *rank) {
    FOR_EACH(span, &kineto->operators) {
        rank_add_span(rank, *span, span->time.start, NULL);
    }
    FOR_EACH(call, &kineto->host_collectives) {
        const struct span span = {call->time, call->name, ROLE_HOST_COMMUNICATION, NO_STEP};
        rank_add_span(rank, span, span.time.start, &call->traits);
    }
    /* What clipping leaves out is no loss. */
    rank->outside_steps = 0;
}

static void finish(void *state, struct reading *reading) {
    struct kineto *kineto = state;
    const struct record *distributed = &reading->document.distributed;
    const bool has_kernels = kineto->kernels.kernels.count > 0;
    struct rank *rank = reading_add_rank(reading, record_count(distributed, HEADER_RANK),
                                         &kineto->markers, !has_kernels);
    if (has_kernels) {
        ARRAY_FREE(&kineto->operators);
        kernels_place(&kineto->kernels, reading, rank);
    } else {
        place_host_spans(kineto, rank);
    }
    if (kineto->has_several_gpus) {
        add_message(
            &reading->trace->warnings,
            "it holds kernels of several GPUs, which count as one, so overlap is overstated");
    }
    if (has_kernels) {
        warn_of(reading, "only kernels count in a GPU trace; Gloo operations left out",
                kineto->gloo_spans);
    } else if (kineto->nccl_spans > 0) {
        add_message(
            &reading->trace->warnings,
            "it has NCCL calls but no kernels: record with ProfilerActivity.CUDA to see them");
    }
    const bool has_one_group = record_count(distributed, HEADER_GROUP_COUNT) <= 1;
    FOR_EACH(collective, &rank->collectives) {
        if (collective->traits.group_size == UNKNOWN && has_one_group) {
            collective->traits.group_size = as_rank(record_count(distributed, HEADER_WORLD_SIZE));
        }
    }
}

static void release(void *state) {
    struct kineto *kineto = state;
    ARRAY_FREE(&kineto->markers);
    ARRAY_FREE(&kineto->operators);
    ARRAY_FREE(&kineto->host_collectives);
    kernels_free(&kineto->kernels);
}

const struct format kineto_format = {.name = "kineto",
                                     .clock = CLOCK_OF_HOST,
                                     .state_bytes = sizeof(struct kineto),
                                     .take = take,
                                     .finish = finish,
                                     .release = release};
