/* One operation, read from Python's tuple so that it can be made without the GIL. */
#pragma once

#include "native.h"

/* As in _calls.py. */
enum call_kind {
    CALL_ALL_REDUCE,
    CALL_REDUCE_SCATTER,
    CALL_REDUCE,
    CALL_ALL_GATHER,
    CALL_BROADCAST,
    CALL_GATHER,
    CALL_SCATTER,
    CALL_ALL_TO_ALL,
    CALL_BARRIER,
    CALL_ALL_GATHER_V,
    CALL_ALL_TO_ALL_V,
    CALL_SEND,
    CALL_RECV,
    CALL_SEND_TAGGED,
    CALL_RECV_TAGGED,
    CALL_PUT_SIGNAL,
    CALL_SIGNAL,
    CALL_WAIT_SIGNAL
};

struct call {
    enum call_kind kind;
    const void *input;
    void *output;
    size_t count;
    size_t *counts; /* an uneven call's: one a rank, and for all-to-all then the output's */
    size_t offset;  /* a put's */
    rondo_type type;
    rondo_op op; /* or a signal */
    uint32_t tag;
    int root;
};

/* False with an exception set. Either way, call_clear frees what it holds. */
bool call_parse(struct call *call, PyObject *tuple, int rank_count);
void call_clear(struct call *call);

rondo_status call_make(const struct call *call, rondo_comm *comm, rondo_stream stream);
rondo_status call_submit(const struct call *call, rondo_comm *comm, const rondo_key *key,
                         rondo_stream stream, rondo_request **request);
