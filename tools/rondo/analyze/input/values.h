/* A small document as a tree of values, from JSON or from a pickle. Neither can run any code. */
#pragma once

#include "rondo/analyze/containers.h"
#include "rondo/analyze/input/scanner.h"

enum {
    MOST_VALUES = 1 << 23,
    VALUES_OF_LIST = 4 /* a list counts as so many, for the memory that it takes */
};

enum value_type {
    VALUE_NONE, /* also what is of no use, such as a fraction */
    VALUE_NUMBER,
    VALUE_TEXT,
    VALUE_LIST,
    VALUE_MAP /* keys and values take turns in its list */
};

/* Packed, since a dump has millions. */
struct __attribute__((packed)) value {
    uint8_t type; /* an enum value_type */
    union {
        int64_t number; /* 0 or 1 for a truth value */
        const char *text;
        struct value_list *list; /* a pickle's may be shared, and may hold themselves */
    };
};

NAMED_ARRAY(values, struct value);

struct value_list {
    struct values values;
    bool is_cut; /* the file ends within it */
};

struct tree {
    struct names *texts; /* the caller's, which owns every text */
    struct value root;
    ARRAY(struct value_list *) lists;
    ARRAY(char) scratch;
    size_t value_count;
    bool is_cut;
};

/* These keep what comes before a cut. A failure goes to the scanner's error. */
void tree_read_json(struct tree *tree, struct scanner *scanner, enum token token);
void tree_read_pickle(struct tree *tree, struct scanner *scanner);
void tree_free(struct tree *tree);

/* Whether the text at which the scanner stands starts as a pickle does. */
bool is_pickle(const struct scanner *scanner);

/* ---- For the two readers ---- */

struct value tree_new_list(struct tree *tree, enum value_type type);
struct value tree_new_text(struct tree *tree, const char *bytes, size_t count);

/* Counts a value. Past the limit, it ends the scan and returns false. */
bool tree_has_room(struct tree *tree, struct scanner *scanner);
