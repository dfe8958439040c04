/*
 * A graph is a list, in the order of its capture. CUDA too may run a graph's branches one after
 * another, so whatever needs them to run side by side hangs here.
 */
#include "sim/driver/graphs.h"

#include <stdlib.h>

enum {
    CAPTURE_MODE_GLOBAL = 0,
    CAPTURE_INVALIDATED = 2
};

struct user_object {
    void (*destroy)(void *data);
    void *data;
    struct user_object *next;
};

/* Its executable form is itself, with one more reference. Each launch holds one too. */
struct cu_graph_handle {
    struct command_list commands;
    struct user_object *objects;
    int references;

    /* While it is captured. */
    uint64_t id;
    int mode;
    pthread_t thread;
    bool is_invalidated;
    TAILQ_HEAD(, cu_stream_handle) streams; /* the first began it */
    TAILQ_ENTRY(cu_graph_handle) in_captures;
};

static TAILQ_HEAD(, cu_graph_handle) captures = TAILQ_HEAD_INITIALIZER(captures);
static THREAD_LOCAL int thread_mode = CAPTURE_MODE_GLOBAL;

static void graph_release(void *argument) {
    cu_graph graph = argument;
    if (--graph->references > 0) {
        return;
    }
    FOR_EACH_REMOVABLE(struct command, command, &graph->commands, in_order) {
        if (command->work.event) {
            event_release(command->work.event);
        }
        command_release(command);
    }
    for (struct user_object *object = graph->objects, *next; object; object = next) {
        next = object->next;
        object->destroy(object->data);
        free(object);
    }
    free(graph);
}

/* ---- Capturing ---- */

static cu_result invalidate(cu_graph graph, cu_result reason) {
    graph->is_invalidated = true;
    return reason;
}

cu_result enqueue(cu_stream stream, const struct work *work, const void *payload) {
    RETURN_IF_ERROR(stream->context->error);
    cu_graph graph = stream->capture;
    if (!graph) {
        stream_append(stream, work, payload);
        return CU_SUCCESS;
    }
    if (graph->is_invalidated) {
        return CU_ERROR_CAPTURE_INVALIDATED;
    }
    struct command *command = command_new(work, payload);
    TAILQ_INSERT_TAIL(&graph->commands, command, in_order);
    if (work->event) {
        work->event->references++;
    }
    return CU_SUCCESS;
}

cu_result check_allowed_during_capture(void) {
    cu_graph graph;
    TAILQ_FOREACH(graph, &captures, in_captures) {
        const bool forbids_here =
            pthread_equal(graph->thread, pthread_self())
                ? graph->mode != CU_CAPTURE_MODE_RELAXED && thread_mode != CU_CAPTURE_MODE_RELAXED
                : graph->mode == CAPTURE_MODE_GLOBAL && thread_mode == CAPTURE_MODE_GLOBAL;
        if (forbids_here) {
            return invalidate(graph, CU_ERROR_CAPTURE_UNSUPPORTED);
        }
    }
    return CU_SUCCESS;
}

cu_result check_not_captured(cu_stream stream) {
    return stream->capture ? invalidate(stream->capture, CU_ERROR_CAPTURE_UNSUPPORTED) : CU_SUCCESS;
}

static void join(cu_graph graph, cu_stream stream) {
    stream->capture = graph;
    TAILQ_INSERT_TAIL(&graph->streams, stream, in_capture);
}

cu_result capture_event_record(cu_event event, cu_stream stream, bool is_external) {
    if (is_external) {
        return enqueue(stream, &(struct work){.kind = COMMAND_RECORD_EVENT, .event = event}, NULL);
    }
    event->capture_id = stream->capture->id;
    return CU_SUCCESS;
}

cu_result capture_event_wait(cu_stream stream, cu_event event, bool is_external) {
    if (is_external && stream->capture) {
        return enqueue(stream, &(struct work){.kind = COMMAND_WAIT_FOR_EVENT, .event = event},
                       NULL);
    }
    cu_graph graph = TAILQ_FIRST(&captures);
    while (graph && graph->id != event->capture_id) {
        graph = TAILQ_NEXT(graph, in_captures);
    }
    if (stream->capture && stream->capture != graph) {
        const bool was_recorded = event->recorded_at != 0 || event->capture_id != 0;
        return was_recorded ? invalidate(stream->capture, CU_ERROR_CAPTURE_ISOLATION) : CU_SUCCESS;
    }
    if (!graph) {
        return CU_ERROR_INVALID_VALUE;
    }
    if (!stream->capture) {
        join(graph, stream);
    }
    return CU_SUCCESS;
}

cu_result cuStreamBeginCapture_v2(cu_stream stream, int mode) {
    static uint64_t capture_count;
    LOCK_DRIVER();
    if ((uintptr_t)stream <= CU_STREAM_LEGACY) {
        return CU_ERROR_CAPTURE_UNSUPPORTED;
    }
    if (stream->capture) {
        return CU_ERROR_ILLEGAL_STATE;
    }
    cu_graph graph = allocate(sizeof *graph);
    graph->references = 1;
    graph->id = ++capture_count;
    graph->mode = mode;
    graph->thread = pthread_self();
    TAILQ_INIT(&graph->commands);
    TAILQ_INIT(&graph->streams);
    TAILQ_INSERT_TAIL(&captures, graph, in_captures);
    join(graph, stream);
    return CU_SUCCESS;
}

cu_result cuStreamEndCapture(cu_stream stream, cu_graph *graph) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    cu_graph captured = stream->capture;
    if (!captured || stream != TAILQ_FIRST(&captured->streams)) {
        return CU_ERROR_ILLEGAL_STATE;
    }
    TAILQ_REMOVE(&captures, captured, in_captures);
    TAILQ_FOREACH(stream, &captured->streams, in_capture) {
        stream->capture = NULL;
    }
    *graph = captured->is_invalidated ? NULL : captured;
    if (!*graph) {
        graph_release(captured);
        return CU_ERROR_CAPTURE_INVALIDATED;
    }
    return CU_SUCCESS;
}

/* NOLINTBEGIN(readability-non-const-parameter): the driver's signature */
cu_result cuStreamGetCaptureInfo_v2(cu_stream stream, int *state, uint64_t *id, void *graph,
                                    void *nodes, size_t *node_count) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    cu_graph captured = stream->capture;
    *state = 0;
    if (captured) {
        *state = captured->is_invalidated ? CAPTURE_INVALIDATED : CU_CAPTURE_ACTIVE;
    }
    if (captured && id) {
        *id = captured->id;
    }
    if (captured && graph) {
        *(cu_graph *)graph = captured;
    }
    return nodes || node_count ? CU_ERROR_NOT_SUPPORTED : CU_SUCCESS;
}
/* NOLINTEND(readability-non-const-parameter) */

cu_result cuThreadExchangeStreamCaptureMode(int *mode) {
    const int earlier = thread_mode;
    thread_mode = *mode;
    *mode = earlier;
    return CU_SUCCESS;
}

/* ---- Graphs ---- */

/* It can only be moved to one graph. */
cu_result cuUserObjectCreate(void **object, void *data, void (*destroy)(void *),
                             unsigned references, unsigned flags) {
    if (references != 1 || flags != CU_USER_OBJECT_NO_SYNC) {
        return CU_ERROR_NOT_SUPPORTED;
    }
    struct user_object *made = allocate(sizeof *made);
    *made = (struct user_object){.destroy = destroy, .data = data};
    *object = made;
    return CU_SUCCESS;
}

cu_result cuGraphRetainUserObject(void *graph, void *object, unsigned references, unsigned flags) {
    if (references != 1 || flags != CU_USER_OBJECT_MOVE) {
        return CU_ERROR_NOT_SUPPORTED;
    }
    LOCK_DRIVER();
    cu_graph owner = graph;
    struct user_object *moved = object;
    moved->next = owner->objects;
    owner->objects = moved;
    return CU_SUCCESS;
}

cu_result cuGraphInstantiateWithFlags(cu_graph_exec *exec, cu_graph graph,
                                      unsigned long long flags) {
    if (flags != 0) {
        return CU_ERROR_NOT_SUPPORTED;
    }
    LOCK_DRIVER();
    graph->references++;
    *exec = (cu_graph_exec)graph;
    return CU_SUCCESS;
}

cu_result cuGraphLaunch(cu_graph_exec exec, cu_stream stream) {
    LOCK_DRIVER();
    RETURN_IF_ERROR(stream_find(&stream));
    RETURN_IF_ERROR(stream->context->error);
    RETURN_IF_ERROR(check_not_captured(stream));
    cu_graph graph = (cu_graph)exec;
    const struct command *command;
    TAILQ_FOREACH(command, &graph->commands, in_order) {
        if (command->work.kind == COMMAND_RECORD_EVENT) {
            event_record(command->work.event, stream);
        } else if (command->work.kind == COMMAND_WAIT_FOR_EVENT) {
            stream_wait_for_event(stream, command->work.event);
        } else {
            stream_append(stream, &command->work, command->payload);
        }
    }
    graph->references++;
    const struct work end = {
        .kind = COMMAND_END_OF_GRAPH, .function = graph_release, .data = graph};
    stream_append(stream, &end, NULL);
    return CU_SUCCESS;
}

cu_result cuGraphDestroy(cu_graph graph) {
    LOCK_DRIVER();
    graph_release(graph);
    return CU_SUCCESS;
}

cu_result cuGraphExecDestroy(cu_graph_exec exec) {
    return cuGraphDestroy((cu_graph)exec);
}
