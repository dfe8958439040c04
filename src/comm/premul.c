/* A communicator's PreMulSum operators. */
#include "comm/comm.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_OPERATORS = 1 << 16,
    HANDLE_RANGES = (1 << 15) - 1
};

struct premul {
    bool in_use;
    bool scalar_on_device;
    rondo_type type;
    uint64_t scalar;
};

static struct premul *find(const struct premul_table *table, rondo_op op) {
    const int64_t index = (int64_t)op - table->first_handle;
    if (index < 0 || index >= table->capacity || !table->entries[index].in_use) {
        status_report("op is %d, which is neither built in nor made on this communicator", op);
        return NULL;
    }
    return &table->entries[index];
}

rondo_status premul_apply(const struct premul_table *table, rondo_op op,
                          struct operation *operation) {
    const struct premul *premul = find(table, op);
    if (!premul) {
        return RONDO_ERROR_ARGUMENT;
    }
    if (premul->type != operation->type) {
        return fail(RONDO_ERROR_ARGUMENT, "op was made for %s, but the datatype is %s",
                    type_table[premul->type].name, type_table[operation->type].name);
    }
    operation->op = OP_PREMUL_SUM;
    operation->scalar = premul->scalar;
    operation->scalar_on_device = premul->scalar_on_device;
    return RONDO_OK;
}

static rondo_status find_free_entry(struct premul_table *table, int *index) {
    for (*index = 0; *index < table->capacity; ++*index) {
        if (!table->entries[*index].in_use) {
            return RONDO_OK;
        }
    }
    if (table->capacity == MOST_OPERATORS) {
        return fail(RONDO_ERROR_USAGE, "a communicator holds at most %d operators", MOST_OPERATORS);
    }
    const int capacity = table->capacity ? 2 * table->capacity : 4;
    struct premul *entries = realloc(table->entries, (size_t)capacity * sizeof *entries);
    if (!entries) {
        return fail_no_memory("an operator");
    }
    memset(entries + table->capacity, 0, (size_t)(capacity - table->capacity) * sizeof *entries);
    if (table->capacity == 0) {
        static atomic_uint ranges_used;
        const unsigned range = atomic_fetch_add(&ranges_used, 1) % HANDLE_RANGES + 1;
        table->first_handle = (int)range * MOST_OPERATORS;
    }
    table->entries = entries;
    table->capacity = capacity;
    return RONDO_OK;
}

static rondo_status create(rondo_comm *comm, rondo_op *op, const void *scalar, rondo_type type,
                           int scalar_on_device) {
    RETURN_IF_FAILED(check_not_null(op, "op"));
    RETURN_IF_FAILED(check_not_null(scalar, "scalar"));
    if ((unsigned)type >= TYPE_COUNT) {
        return fail(RONDO_ERROR_ARGUMENT, "datatype is %d, which is not a type", (int)type);
    }
    if (!type_takes_op(type, OP_PREMUL_SUM)) {
        return fail(RONDO_ERROR_ARGUMENT, "datatype is %s, which has no pre-multiplied sum",
                    type_table[type].name);
    }
    RETURN_IF_FAILED(comm_check(comm, CALL_CONFIGURE));
    struct premul premul = {.in_use = true, .scalar_on_device = scalar_on_device, .type = type};
    if (!scalar_on_device) {
        memcpy(&premul.scalar, scalar, type_table[type].bytes);
    } else {
        RETURN_IF_FAILED(executor_check_scalar(&comm->executor, scalar, type, &premul.scalar));
    }
    struct premul_table *table = &comm->premuls;
    int index;
    pthread_mutex_lock(&table->lock);
    const rondo_status status = find_free_entry(table, &index);
    if (status == RONDO_OK) {
        table->entries[index] = premul;
        *op = table->first_handle + index;
    }
    pthread_mutex_unlock(&table->lock);
    return status;
}

rondo_status rondo_op_create_premul_sum(rondo_comm *comm, rondo_op *op, const void *scalar,
                                        rondo_type type, int scalar_on_device) {
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    return handle_leave(create(object, op, scalar, type, scalar_on_device));
}

static rondo_status destroy(rondo_comm *comm, rondo_op op) {
    if (op_is_built_in(op)) {
        return fail(RONDO_ERROR_ARGUMENT, "op is %s, which is built in", op_names[op_built_in(op)]);
    }
    pthread_mutex_lock(&comm->premuls.lock);
    struct premul *premul = find(&comm->premuls, op);
    if (premul) {
        premul->in_use = false;
    }
    pthread_mutex_unlock(&comm->premuls.lock);
    return premul ? RONDO_OK : RONDO_ERROR_ARGUMENT;
}

rondo_status rondo_op_destroy(rondo_comm *comm, rondo_op op) {
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    return handle_leave(destroy(object, op));
}
