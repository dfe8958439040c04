#include "transport/plugin/connect_threads.h"

#include "transport/plugin/instance.h"
#include "util/backoff.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <stdlib.h>

enum call_state {
    CALL_QUEUED,
    CALL_RUNNING,
    CALL_ABANDONED, /* it is running, and nobody will collect it */
    CALL_FINISHED
};

struct connect_call {
    enum connect_kind kind;
    enum call_state state;
    TAILQ_ENTRY(connect_call) in_queue;

    /* These are the thread's own while it runs. */
    struct plugin_end end;
    bool was_made_before;
    int64_t had_descriptors_at;
    struct text trouble;
};

struct connect_thread {
    struct plugin_instance *instance;
    pthread_t id;
    int64_t called_at; /* 0 outside the plugin */
    bool must_end;
    bool is_detached;
    TAILQ_ENTRY(connect_thread) in_all;
};

struct doorbell plugin_doorbell;

static const char *const call_names[] = {
    [CONNECT_LISTEN] = "listen", [CONNECT_CONNECT] = "connect", [CONNECT_ACCEPT] = "accept"};

static void enqueue(struct connect_threads *threads, struct connect_call *call) {
    call->state = CALL_QUEUED;
    TAILQ_INSERT_TAIL(&threads->queue, call, in_queue);
    threads->queue_length++;
}

static void dequeue(struct connect_threads *threads, struct connect_call *call) {
    TAILQ_REMOVE(&threads->queue, call, in_queue);
    threads->queue_length--;
}

static void close_end(const struct plugin_instance *instance, const struct plugin_end *end) {
    const struct adapter *calls = &instance->plugin->calls;
    if (end->net_comm && !end->may_be_unfinished) {
        (end->listener ? calls->close_receiver : calls->close_sender)(end->net_comm);
    }
    if (end->listener) {
        calls->close_listener(end->listener);
    }
}

/* ---- The threads ---- */

/* A plugin keeps the state of an unfinished connect in the handle. */
static int call_plugin(const struct plugin_instance *instance, struct connect_call *call,
                       void **made) {
    const struct adapter *calls = &instance->plugin->calls;
    struct plugin_end *end = &call->end;
    if (call->kind == CONNECT_LISTEN) {
        return calls->listen(calls, instance->context, instance->device, end->handle, made);
    }
    if (call->kind == CONNECT_CONNECT) {
        return calls->connect(calls, instance->context, instance->device, end->handle, made);
    }
    return calls->accept(calls, end->listener, made);
}

/* A plugin that gets no descriptor may only ever say that it is not ready. */
static bool lacks_descriptors(struct connect_call *call) {
    const int64_t now = clock_now();
    if (now - call->had_descriptors_at < CHECK_DESCRIPTORS_EVERY) {
        return false;
    }
    call->had_descriptors_at = now;
    return plugin_lacks_descriptors();
}

/* Returns whether the call has finished. */
static bool make_call(const struct plugin_instance *instance, struct connect_call *call) {
    void *made = NULL;
    const int result = call_plugin(instance, call, &made);
    if (result != NET_SUCCESS) {
        plugin_explain(call_names[call->kind], result, &call->trouble);
    } else if (made && call->kind == CONNECT_LISTEN) {
        call->end.listener = made;
    } else if (made) {
        call->end.net_comm = made;
        /* A plugin with a finalize expects everything to be closed before it. */
        call->end.may_be_unfinished = call->kind == CONNECT_CONNECT && !call->was_made_before &&
                                      !instance->plugin->calls.finalize;
    } else if (call->kind == CONNECT_LISTEN || lacks_descriptors(call)) {
        text_add(&call->trouble, "its %s did not finish", call_names[call->kind]);
    }
    call->was_made_before = true;
    return made || call->trouble.length > 0;
}

/* It releases the lock meanwhile. Returns whether the call has left the queue for good. */
static bool serve(struct connect_thread *thread, struct connect_call *call) {
    struct plugin_instance *instance = thread->instance;
    struct connect_threads *threads = &instance->connect_threads;
    dequeue(threads, call);
    call->state = CALL_RUNNING;
    thread->called_at = clock_now();
    pthread_mutex_unlock(&threads->lock);
    const bool has_finished = make_call(instance, call);
    pthread_mutex_lock(&threads->lock);
    const bool is_abandoned = call->state == CALL_ABANDONED;
    if (is_abandoned) {
        pthread_mutex_unlock(&threads->lock);
        close_end(instance, &call->end);
        free(call);
        pthread_mutex_lock(&threads->lock);
    } else if (has_finished) {
        call->state = CALL_FINISHED;
        doorbell_wake(&plugin_doorbell);
    } else {
        enqueue(threads, call);
    }
    thread->called_at = 0;
    return is_abandoned || has_finished;
}

/* It pauses after each pass over the queue. */
static void serve_until_told_to_end(struct connect_thread *thread) {
    struct connect_threads *threads = &thread->instance->connect_threads;
    const struct backoff fresh = backoff_start(NULL, CONNECT_RETRY_EVERY, true);
    struct backoff backoff = fresh;
    int vain_calls = 0;
    while (!thread->must_end) {
        struct connect_call *call = TAILQ_FIRST(&threads->queue);
        if (!call) {
            pthread_cond_wait(&threads->has_news, &threads->lock);
            backoff = fresh;
        } else if (serve(thread, call)) {
            backoff = fresh;
        } else if (++vain_calls >= threads->queue_length) {
            vain_calls = 0;
            pthread_mutex_unlock(&threads->lock);
            backoff_pause(&backoff);
            pthread_mutex_lock(&threads->lock);
        }
    }
}

static void *run(void *argument) {
    struct connect_thread *thread = argument;
    struct plugin_instance *instance = thread->instance;
    struct connect_threads *threads = &instance->connect_threads;
    const struct plugin_entry entry = plugin_enter(instance->plugin, instance->cuda_context);
    pthread_mutex_lock(&threads->lock);
    serve_until_told_to_end(thread);
    const bool is_detached = thread->is_detached;
    const bool is_last = is_detached && --threads->user_count == 0;
    pthread_mutex_unlock(&threads->lock);
    plugin_leave(entry);
    if (is_detached) {
        free(thread);
    }
    if (is_last) {
        threads->release(instance);
    }
    return NULL;
}

/* Makes sure that some thread will come to the queue. The lock is held. */
static rondo_status provide_thread(struct plugin_instance *instance) {
    struct connect_threads *threads = &instance->connect_threads;
    const int64_t patience = instance->plugin->is_known_to_block ? 0 : PLUGIN_CALL_IS_BLOCKED_AFTER;
    const int64_t now = clock_now();
    struct connect_thread *thread;
    TAILQ_FOREACH(thread, &threads->threads, in_all) {
        if (thread->called_at == 0 || now - thread->called_at < patience) {
            pthread_cond_signal(&threads->has_news);
            return RONDO_OK;
        }
    }
    thread = malloc(sizeof *thread);
    if (!thread) {
        return fail_no_memory("a connection");
    }
    *thread = (struct connect_thread){.instance = instance};
    const rondo_status status = thread_start(&thread->id, "rondo-connect", run, thread);
    if (status != RONDO_OK) {
        free(thread);
        return status;
    }
    TAILQ_INSERT_TAIL(&threads->threads, thread, in_all);
    return RONDO_OK;
}

void connect_threads_open(struct connect_threads *threads) {
    *threads = (struct connect_threads){
        .lock = PTHREAD_MUTEX_INITIALIZER, .has_news = PTHREAD_COND_INITIALIZER, .user_count = 1};
    TAILQ_INIT(&threads->queue);
    TAILQ_INIT(&threads->threads);
}

void connect_threads_close(struct plugin_instance *instance, instance_releaser *release) {
    struct connect_threads *threads = &instance->connect_threads;
    pthread_mutex_lock(&threads->lock);
    threads->release = release;
    for (struct connect_thread *thread; (thread = TAILQ_FIRST(&threads->threads));) {
        TAILQ_REMOVE(&threads->threads, thread, in_all);
        thread->must_end = true;
        thread->is_detached = thread->called_at != 0;
        if (thread->is_detached) {
            threads->user_count++;
            pthread_detach(thread->id);
            continue;
        }
        pthread_cond_broadcast(&threads->has_news);
        pthread_mutex_unlock(&threads->lock);
        pthread_join(thread->id, NULL);
        free(thread);
        pthread_mutex_lock(&threads->lock);
    }
    const bool is_last = --threads->user_count == 0;
    pthread_mutex_unlock(&threads->lock);
    if (is_last) {
        release(instance);
    }
}

/* ---- The ends ---- */

rondo_status plugin_end_start(struct plugin_instance *instance, struct plugin_end *end,
                              enum connect_kind kind) {
    struct connect_threads *threads = &instance->connect_threads;
    struct connect_call *call = malloc(sizeof *call);
    if (!call) {
        return fail_no_memory("a connection");
    }
    *call = (struct connect_call){.kind = kind, .end = *end, .had_descriptors_at = clock_now()};
    pthread_mutex_lock(&threads->lock);
    const rondo_status status = provide_thread(instance);
    if (status == RONDO_OK) {
        enqueue(threads, call);
        end->call = call;
    } else {
        free(call);
    }
    pthread_mutex_unlock(&threads->lock);
    return status;
}

bool plugin_end_collect(struct plugin_instance *instance, struct plugin_end *end,
                        struct text *trouble) {
    struct connect_threads *threads = &instance->connect_threads;
    struct connect_call *call = end->call;
    if (!call) {
        return false;
    }
    pthread_mutex_lock(&threads->lock);
    if (call->state == CALL_QUEUED && provide_thread(instance) != RONDO_OK) {
        dequeue(threads, call);
        text_add(&call->trouble, "%s", rondo_last_error());
        call->state = CALL_FINISHED;
    }
    const bool has_finished = call->state == CALL_FINISHED;
    pthread_mutex_unlock(&threads->lock);
    if (has_finished) {
        *end = call->end;
        *trouble = call->trouble;
        free(call);
    }
    return has_finished;
}

void plugin_end_close(struct plugin_instance *instance, struct plugin_end *end) {
    struct connect_threads *threads = &instance->connect_threads;
    struct connect_call *call = end->call;
    if (!call) {
        close_end(instance, end);
        return;
    }
    pthread_mutex_lock(&threads->lock);
    const bool is_running = call->state == CALL_RUNNING;
    if (is_running) {
        call->state = CALL_ABANDONED;
    } else if (call->state == CALL_QUEUED) {
        dequeue(threads, call);
    }
    pthread_mutex_unlock(&threads->lock);
    if (!is_running) {
        close_end(instance, &call->end);
        free(call);
    }
}
