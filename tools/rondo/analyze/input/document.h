/* The frame that all formats share: an array of events, bare or in an object with a header. */
#pragma once

#include "rondo/analyze/input/record.h"

/* Reads an event whose brace has been scanned. Returns TOKEN_CLOSE, or what stopped it. */
typedef enum token event_reader(struct scanner *scanner, void *context);

/* A process group or a communicator that the header lists. */
struct listed_group {
    struct record fields;
    ARRAY(int64_t) ranks;
};

struct document {
    event_reader *read_event;
    void *context;

    struct record header;      /* the outermost object's own fields */
    struct record distributed; /* PyTorch's distributedInfo */
    struct record own;         /* Rondo's rondoTrace */
    ARRAY(struct listed_group) groups;

    bool has_event_array;
    bool is_foreign; /* the scanner's error says that this is no trace */
    bool is_cut;
    uint64_t damaged_events;
    uint64_t first_damage_offset;
};

/* Reads the outermost value that began with `token`. A file may hold several. */
void document_read(struct document *document, struct scanner *scanner, enum token token);
void document_free(struct document *document);

/* Ends the scan, since the file is no trace. Returns TOKEN_END. */
enum token document_reject(struct document *document, struct scanner *scanner, const char *why);
