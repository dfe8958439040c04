/* A communicator's PreMulSum operators. */
#ifndef RONDO_COMM_PREMUL_H
#define RONDO_COMM_PREMUL_H

#include "exec/operation.h"

#include <pthread.h>

struct premul {
    bool in_use;
    bool scalar_on_device;
    rondo_type type;
    uint64_t scalar;
};

struct premul_table {
    /* Against keyed calls, which any thread may make. Ordinary ones read without it. */
    pthread_mutex_t lock;
    struct premul *entries;
    int capacity;
    int first_handle; /* differs between communicators, so that a stray handle is caught */
};

/* Copies the operator into the operation, which then no longer depends on it. */
rondo_status premul_apply(const struct premul_table *table, rondo_op op,
                          struct operation *operation);

void premul_table_free(struct premul_table *table);

#endif
