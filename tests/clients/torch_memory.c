/*
 * As in PyTorch 2.14, every segment is registered. Later releases register those of private pools,
 * which a graph's capture allocates from. Any result but ncclSuccess would be an exception in the
 * allocator, or in the watchdog before it revokes.
 */
#include "clients/torch_group.h"
#include "support/gpu.h"

#include <stdlib.h>

enum {
    MOST_GROUPS = 4,
    CAPTURE_RELAXED = 2
};

struct segment {
    float *base;
    size_t bytes;
    bool is_in_pool;
    void *handles[MOST_GROUPS];
    ncclWindow_t windows[MOST_GROUPS];
    TAILQ_ENTRY(segment) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, segment) segments = TAILQ_HEAD_INITIALIZER(segments);
static struct group *groups[MOST_GROUPS];

#define CHECK_NCCL(call) CHECK_THAT(torch_check(NULL, call, #call), "%s", torch_exception())

static void register_segment(struct segment *segment, int place) {
    CHECK_NCCL(ncclCommRegister(groups[place]->comm, segment->base, segment->bytes,
                                &segment->handles[place]));
}

static void deregister_segment(struct segment *segment, int place) {
    if (segment->windows[place]) {
        CHECK_NCCL(ncclCommWindowDeregister(groups[place]->comm, segment->windows[place]));
        segment->windows[place] = NULL;
    }
    CHECK_NCCL(ncclCommDeregister(groups[place]->comm, segment->handles[place]));
}

/* Gives MOST_GROUPS if the group has no place. */
static int place_of(const struct group *group) {
    int place = 0;
    while (place < MOST_GROUPS && groups[place] != group) {
        place++;
    }
    return place;
}

void allocator_attach(struct group *group) {
    pthread_mutex_lock(&lock);
    const int place = place_of(NULL);
    CHECK(place < MOST_GROUPS);
    groups[place] = group;
    struct segment *segment;
    TAILQ_FOREACH(segment, &segments, link) {
        register_segment(segment, place);
    }
    pthread_mutex_unlock(&lock);
}

void allocator_detach(struct group *group) {
    pthread_mutex_lock(&lock);
    const int place = place_of(group);
    if (place < MOST_GROUPS) {
        struct segment *segment;
        TAILQ_FOREACH(segment, &segments, link) {
            deregister_segment(segment, place);
        }
        groups[place] = NULL;
    }
    pthread_mutex_unlock(&lock);
}

/* Only the allocation itself is exempt from a capture's rules, and not the hook that follows. */
static void allocate(struct segment *segment) {
    int capture_mode = CAPTURE_RELAXED;
    GPU(cuThreadExchangeStreamCaptureMode, &capture_mode);
    if (segment->is_in_pool) {
        CHECK_NCCL(ncclMemAlloc((void **)&segment->base, segment->bytes));
    } else {
        GPU(cuMemAlloc_v2, &segment->base, segment->bytes);
    }
    GPU(cuThreadExchangeStreamCaptureMode, &capture_mode);
}

static float *add_segment(size_t count, bool is_in_pool) {
    if (count == 0) {
        return NULL;
    }
    struct segment *segment = calloc(1, sizeof *segment);
    CHECK(segment);
    segment->bytes = count * sizeof(float);
    segment->is_in_pool = is_in_pool;
    allocate(segment);
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&segments, segment, link);
    for (int place = 0; place < MOST_GROUPS; place++) {
        if (groups[place]) {
            register_segment(segment, place);
        }
    }
    pthread_mutex_unlock(&lock);
    return segment->base;
}

float *tensor_new(size_t count) {
    return add_segment(count, false);
}

float *tensor_new_in_pool(size_t count) {
    return add_segment(count, true);
}

static struct segment *segment_of(const float *tensor) {
    struct segment *segment;
    TAILQ_FOREACH(segment, &segments, link) {
        if (segment->base == tensor) {
            return segment;
        }
    }
    test_fail(__FILE__, __LINE__, "%p is no tensor", (const void *)tensor);
}

ncclWindow_t allocator_make_window(struct group *group, float *tensor) {
    pthread_mutex_lock(&lock);
    struct segment *segment = segment_of(tensor);
    ncclWindow_t *window = &segment->windows[place_of(group)];
    CHECK_NCCL(ncclCommWindowRegister(group->comm, segment->base, segment->bytes, window,
                                      NCCL_WIN_COLL_SYMMETRIC));
    CHECK_THAT(*window, "PyTorch takes a null window for a lack of support");
    pthread_mutex_unlock(&lock);
    return *window;
}

void tensor_free(float *tensor) {
    if (!tensor) {
        return;
    }
    pthread_mutex_lock(&lock);
    struct segment *segment = segment_of(tensor);
    TAILQ_REMOVE(&segments, segment, link);
    for (int place = 0; place < MOST_GROUPS; place++) {
        if (groups[place]) {
            deregister_segment(segment, place);
        }
    }
    pthread_mutex_unlock(&lock);
    if (segment->is_in_pool) {
        CHECK_NCCL(ncclMemFree(tensor));
    } else {
        GPU(cuMemFree_v2, tensor);
    }
    free(segment);
}
