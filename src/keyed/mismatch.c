/* Puts into words the ways in which ranks can differ over one use of a key. */
#include "keyed/scheduler.h"

#include "peers/signature.h"

#include <inttypes.h>

enum {
    MOST_SIDES_SHOWN = 4
};

enum field {
    FIELD_KIND,
    FIELD_COUNT,
    FIELD_SIZE, /* in place of the count, where a byte type meets another */
    FIELD_TYPE,
    FIELD_OPERATOR,
    FIELD_ROOT,
    FIELD_END
};

static const char *const field_names[FIELD_END] = {"kind", "count",    "size",
                                                   "type", "operator", "root"};

static uint64_t value_of(const struct shape *shape, enum field field) {
    const uint64_t values[FIELD_END] = {shape->kind + (uint64_t)KIND_COUNT * shape->is_uneven,
                                        shape->count,
                                        shape->count * type_table[shape->type].bytes,
                                        shape->type,
                                        shape->op,
                                        (uint64_t)shape->root};
    return values[field];
}

static void add_value(const struct shape *shape, enum field field, struct text *text) {
    if (field == FIELD_KIND) {
        text_add(text, "%s%s", kind_table[shape->kind].name, shape->is_uneven ? "_v" : "");
    } else if (field == FIELD_SIZE) {
        text_add(text, "%" PRIu64 " bytes", value_of(shape, field));
    } else if (field == FIELD_TYPE) {
        text_add(text, "%s", type_table[shape->type].name);
    } else if (field == FIELD_OPERATOR) {
        text_add(text, "%s", op_names[shape->op]);
    } else {
        text_add(text, "%" PRIu64, value_of(shape, field));
    }
}

static bool matches_any_type(const struct shape *shape) {
    return shape->op == OP_COPY && type_is_byte(shape->type);
}

static bool compares_sizes(const struct shape *shapes, int rank_count) {
    bool has_bytes = false;
    bool has_several_types = false;
    for (int rank = 0; rank < rank_count; rank++) {
        has_bytes |= matches_any_type(&shapes[rank]);
        has_several_types |= shapes[rank].type != shapes[0].type;
    }
    return has_bytes && has_several_types;
}

/* The ranks that gave one value. */
struct side {
    int first_rank;
    int size;
    struct rank_set ranks;
};

/* Gives their number, with the smallest first. Ranks beyond the sides that fit are left out. */
static int find_sides(const struct shape *shapes, int rank_count, enum field field,
                      struct side sides[MOST_SIDES_SHOWN]) {
    int count = 0;
    for (int rank = 0; rank < rank_count; rank++) {
        if (field == FIELD_TYPE && matches_any_type(&shapes[rank])) {
            continue;
        }
        int side = 0;
        while (side < count &&
               value_of(&shapes[sides[side].first_rank], field) != value_of(&shapes[rank], field)) {
            side++;
        }
        if (side == count && count < MOST_SIDES_SHOWN) {
            sides[count++] = (struct side){.first_rank = rank};
        }
        if (side < count) {
            sides[side].size++;
            rank_set_add(&sides[side].ranks, rank);
        }
    }
    for (int sorted = 1; sorted < count; sorted++) {
        for (int i = sorted; i > 0 && sides[i].size < sides[i - 1].size; i--) {
            const struct side moved = sides[i];
            sides[i] = sides[i - 1];
            sides[i - 1] = moved;
        }
    }
    return count;
}

static bool describe_field(const struct shape *shapes, enum field field,
                           const struct peer_table *peers, struct text *text) {
    struct side sides[MOST_SIDES_SHOWN];
    const int count = find_sides(shapes, peers->rank_count, field, sides);
    if (count < 2) {
        return false;
    }
    text_add(text, "the ranks disagree on the %s: ", field_names[field]);
    for (int side = 0; side < count; side++) {
        text_add(text, "%s", side > 0 ? "; " : "");
        peers_name_set(peers, &sides[side].ranks, text);
        text_add(text, " gave ");
        add_value(&shapes[sides[side].first_rank], field, text);
    }
    return true;
}

static const struct type_info *type_of(const struct use *use, size_t rank) {
    return &type_table[use->shapes ? use->shapes[rank].type : use->shape.type];
}

static void add_count(const struct use *use, size_t rank, uint64_t count, struct text *text) {
    text_add(text, "%" PRIu64, count);
    if (use->shapes) {
        text_add(text, " %s", type_of(use, rank)->name);
    }
}

static bool describe_uneven_counts(const struct use *use, const struct peer_table *peers,
                                   struct text *text) {
    const size_t n = (size_t)peers->rank_count;
    for (size_t sender = 0; sender < n; sender++) {
        for (size_t receiver = 0; receiver < n; receiver++) {
            const uint64_t sent = use->counts[2 * n * sender + receiver];
            const uint64_t expected = use->counts[2 * n * receiver + n + sender];
            if (sent * type_of(use, sender)->bytes != expected * type_of(use, receiver)->bytes) {
                text_add(text, "the ranks disagree on the %s: ",
                         field_names[use->shapes ? FIELD_SIZE : FIELD_COUNT]);
                peer_name(peers, (int)sender, text);
                text_add(text, " sends ");
                add_count(use, sender, sent, text);
                text_add(text, " to ");
                peer_name(peers, (int)receiver, text);
                text_add(text, ", which expects ");
                add_count(use, receiver, expected, text);
                return true;
            }
        }
    }
    return false;
}

static bool describe_shapes(const struct shape *shapes, const struct peer_table *peers,
                            struct text *text) {
    const enum field unused = compares_sizes(shapes, peers->rank_count) ? FIELD_COUNT : FIELD_SIZE;
    for (enum field field = 0; field < FIELD_END; field++) {
        if (field != unused && describe_field(shapes, field, peers, text)) {
            return true;
        }
    }
    return false;
}

bool use_describe_mismatch(const struct use *use, const struct peer_table *peers,
                           struct text *text) {
    return (use->shapes && describe_shapes(use->shapes, peers, text)) ||
           (use->counts && describe_uneven_counts(use, peers, text));
}
