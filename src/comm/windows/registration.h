/* The collective that makes a window. A group runs those of different ranks side by side. */
#pragma once

#include "rondo.h"

struct registration {
    rondo_comm *comm; /* referenced */
    void *buffer;
    size_t bytes;
    int flags;
    rondo_window **window;
};

/* Runs them all, and gives the first error. */
rondo_status registrations_run(const struct registration *registrations, size_t count);
