/* The bootstrap call that makes a window. */
#pragma once

#include "comm/bootstrap_calls/call.h"

struct registration {
    struct bootstrap_call call;
    void *buffer;
    size_t bytes;
    int flags;
    rondo_window **window;
};

/* `call` is that of a struct registration. */
rondo_status registration_run(struct bootstrap_call *call);
