/* The fields that any format needs, picked out of one JSON object. */
#pragma once

#include "rondo/analyze/containers.h"
#include "rondo/analyze/input/scanner.h"
#include "util/types.h"

enum scope {
    SCOPE_EVENT,
    SCOPE_ARGS,
    SCOPE_HEADER /* the outermost object, and those in it */
};

/* Columns: constant, scope, key. */
#define FOR_EACH_FIELD(X)                                                                          \
    X(FIELD_PH, SCOPE_EVENT, "ph")                                                                 \
    X(FIELD_CAT, SCOPE_EVENT, "cat")                                                               \
    X(FIELD_NAME, SCOPE_EVENT, "name")                                                             \
    X(FIELD_PID, SCOPE_EVENT, "pid")                                                               \
    X(FIELD_TID, SCOPE_EVENT, "tid")                                                               \
    X(FIELD_TS, SCOPE_EVENT, "ts")                                                                 \
    X(FIELD_DUR, SCOPE_EVENT, "dur")                                                               \
    X(FIELD_ID, SCOPE_EVENT, "id")                                                                 \
    X(FIELD_BIND_ID, SCOPE_EVENT, "bind_id")                                                       \
    X(FIELD_ARGS, SCOPE_EVENT, "args")                                                             \
    X(FIELD_GIVEN_NAME, SCOPE_ARGS, "name")                                                        \
    X(FIELD_BYTES, SCOPE_ARGS, "bytes")                                                            \
    X(KINETO_CORRELATION, SCOPE_ARGS, "correlation")                                               \
    X(KINETO_COLLECTIVE, SCOPE_ARGS, "Collective name")                                            \
    X(KINETO_IN_COUNT, SCOPE_ARGS, "In msg nelems")                                                \
    X(KINETO_OUT_COUNT, SCOPE_ARGS, "Out msg nelems")                                              \
    X(KINETO_TYPE, SCOPE_ARGS, "dtype")                                                            \
    X(KINETO_GROUP_SIZE, SCOPE_ARGS, "Group size")                                                 \
    X(KINETO_GROUP_NAME, SCOPE_ARGS, "Process Group Name")                                         \
    X(KINETO_GROUP_RANKS, SCOPE_ARGS, "Process Group Ranks")                                       \
    X(KINETO_SEQUENCE, SCOPE_ARGS, "Seq")                                                          \
    X(KINETO_SOURCE, SCOPE_ARGS, "Src Rank")                                                       \
    X(KINETO_DESTINATION, SCOPE_ARGS, "Dst Rank")                                                  \
    X(KINETO_INPUT_DIMS, SCOPE_ARGS, "Input Dims")                                                 \
    X(KINETO_INPUT_TYPE, SCOPE_ARGS, "Input type")                                                 \
    X(PADDLE_START, SCOPE_ARGS, "start_time")                                                      \
    X(PADDLE_END, SCOPE_ARGS, "end_time")                                                          \
    X(PADDLE_CORRELATION, SCOPE_ARGS, "correlation id")                                            \
    X(XLA_CORRELATION, SCOPE_ARGS, "correlation_id")                                               \
    X(XLA_STEP, SCOPE_ARGS, "step_num")                                                            \
    X(XLA_OPERATION, SCOPE_ARGS, "hlo_op")                                                         \
    X(XLA_ORDINAL, SCOPE_ARGS, "device_ordinal")                                                   \
    X(XLA_CATEGORY, SCOPE_ARGS, "hlo_category")                                                    \
    X(XLA_INSTRUCTION, SCOPE_ARGS, "long_name")                                                    \
    X(PLUGIN_RANK, SCOPE_ARGS, "Rank")                                                             \
    X(PLUGIN_COMM, SCOPE_ARGS, "CommHash")                                                         \
    X(PLUGIN_SEQUENCE, SCOPE_ARGS, "SeqNum")                                                       \
    X(PLUGIN_COUNT, SCOPE_ARGS, "Count")                                                           \
    X(PLUGIN_PEER, SCOPE_ARGS, "Peer")                                                             \
    X(PLUGIN_TYPE, SCOPE_ARGS, "Datatype")                                                         \
    X(OWN_COMM, SCOPE_ARGS, "comm")                                                                \
    X(OWN_SEQUENCE, SCOPE_ARGS, "seq")                                                             \
    X(OWN_KEY, SCOPE_ARGS, "key")                                                                  \
    X(OWN_PEER, SCOPE_ARGS, "peer")                                                                \
    X(OWN_LINK, SCOPE_ARGS, "link")                                                                \
    X(OWN_CHANNEL, SCOPE_ARGS, "channel")                                                          \
    X(OWN_SUBMITTED, SCOPE_ARGS, "submitted")                                                      \
    X(OWN_ARRIVED, SCOPE_ARGS, "arrived")                                                          \
    X(OWN_UNFINISHED, SCOPE_ARGS, "unfinished")                                                    \
    X(OWN_STEP, SCOPE_ARGS, "step")                                                                \
    X(HEADER_EVENTS, SCOPE_HEADER, "traceEvents")                                                  \
    X(HEADER_SCHEMA, SCOPE_HEADER, "schemaVersion")                                                \
    X(HEADER_BASE_TIME, SCOPE_HEADER, "baseTimeNanoseconds")                                       \
    X(HEADER_DISTRIBUTED, SCOPE_HEADER, "distributedInfo")                                         \
    X(HEADER_RANK, SCOPE_HEADER, "rank")                                                           \
    X(HEADER_WORLD_SIZE, SCOPE_HEADER, "world_size")                                               \
    X(HEADER_GROUP_COUNT, SCOPE_HEADER, "pg_count")                                                \
    X(HEADER_GROUPS, SCOPE_HEADER, "pg_config")                                                    \
    X(HEADER_GROUP_NAME, SCOPE_HEADER, "pg_name")                                                  \
    X(HEADER_GROUP_PURPOSE, SCOPE_HEADER, "pg_desc")                                               \
    X(HEADER_GROUP_SIZE, SCOPE_HEADER, "pg_size")                                                  \
    X(HEADER_GROUP_RANKS, SCOPE_HEADER, "ranks")                                                   \
    X(HEADER_HOST_NAME, SCOPE_HEADER, "host_name")                                                 \
    X(HEADER_HOST, SCOPE_HEADER, "host")                                                           \
    X(HEADER_NAME, SCOPE_HEADER, "name")                                                           \
    X(HEADER_OWN, SCOPE_HEADER, "rondoTrace")                                                      \
    X(HEADER_VERSION, SCOPE_HEADER, "version")                                                     \
    X(HEADER_DROPPED, SCOPE_HEADER, "dropped")                                                     \
    X(HEADER_COMMS, SCOPE_HEADER, "communicators")                                                 \
    X(HEADER_ID, SCOPE_HEADER, "id")                                                               \
    X(HEADER_SIZE, SCOPE_HEADER, "size")                                                           \
    X(HEADER_MERGED, SCOPE_HEADER, "rondoMerged")

enum field {
    FIELD_UNKNOWN,
    FOR_EACH_FIELD(FIRST_COLUMN) FIELD_COUNT
};

/* All zeros is an empty record. */
struct record {
    uint32_t offsets[FIELD_COUNT]; /* into `texts`; 0 if the field is absent */
    ARRAY(char) texts;
};

void record_clear(struct record *record);

/* The field for the key that has just been scanned. */
enum field record_find_field(const struct scanner *scanner, enum scope scope);

/*
 * These return TOKEN_CLOSE, or what stopped them. The first keeps the value that began with
 * `token`; of an array, it keeps the leading scalars, with a space after each. The second reads an
 * object whose brace has been scanned.
 */
enum token record_read_value(struct record *record, enum field field, struct scanner *scanner,
                             enum token token);
enum token record_read(struct record *record, enum scope scope, struct scanner *scanner);

static inline bool record_has(const struct record *record, enum field field) {
    return record->offsets[field] != 0;
}

/* Empty if the field is absent. */
static inline const char *record_text(const struct record *record, enum field field) {
    return record_has(record, field) ? record->texts.items + record->offsets[field] : "";
}

static inline bool record_is(const struct record *record, enum field field, const char *text) {
    return strcmp(record_text(record, field), text) == 0;
}

/* A number from 0 up, quoted or not, or else -1. */
int64_t record_count(const struct record *record, enum field field);

/*
 * Gives the number at `text` times 10 to the `scale`, rounded to nearest. Returns where the number
 * ends, or NULL if there is none or it does not fit. A double would keep only 0.25 us of a
 * time since 1970.
 */
const char *decimal_parse(const char *text, int scale, int64_t *value);
