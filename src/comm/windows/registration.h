/* The bootstrap call that makes a window. */
#pragma once

#include "comm/bootstrap_calls/call.h"

struct registration {
    struct bootstrap_call call;
    void *buffer;
    size_t bytes;
    int flags;
    rondo_window **window;

    /* For rondo_window_allocate, which has no buffer */
    rondo_device_window *allocated;
    const uint32_t **abort_flag;
};

/* `call` is that of a struct registration. */
rondo_status registration_run(struct bootstrap_call *call);
