/* What PyTorch records of a collective, and of its process group. */
#include "rondo/analyze/formats/kineto/kineto.h"
#include "util/util.h"

#include <stdio.h>

/* From record_shapes: the first input's bytes. */
static int64_t input_bytes(const struct record *record) {
    int64_t count = record_has(record, KINETO_INPUT_DIMS) ? 1 : UNKNOWN;
    int64_t dimension = 0;
    for (const char *at = record_text(record, KINETO_INPUT_DIMS);
         (at = decimal_parse(at, 0, &dimension)) != NULL && *at == ' '; at++) {
        count = multiply_sizes(count, dimension);
    }
    char type[32] = "";
    const char *types = record_text(record, KINETO_INPUT_TYPE);
    const char *first = starts_with(types, "unsigned ") || starts_with(types, "signed ")
                            ? strchr(types, ' ') + 1
                            : types;
    memcpy(type, first, min_size(strcspn(first, " "), sizeof type - 1));
    return bytes_of(count, type);
}

static uint64_t see_group(struct seen_groups *seen, const char *name, const char *ranks) {
    const size_t bytes = strlen(ranks) + strlen(name) + 2;
    ARRAY_RESERVE(&seen->key, bytes);
    snprintf(seen->key.items, bytes, "%.*s\n%s", (int)strcspn(ranks, "\n"), ranks, name);
    return names_add(&seen->keys, seen->key.items) + 1;
}

struct traits kineto_traits(struct seen_groups *seen, const struct event *event) {
    const struct record *record = event->record;
    if (!record_has(record, KINETO_COLLECTIVE)) {
        struct traits traits = traits_of_name(event->name);
        traits.bytes = traits.kind == KIND_BARRIER ? UNKNOWN : input_bytes(record);
        traits.is_per_rank = traits.kind == KIND_ALL_GATHER || traits.kind == KIND_GATHER;
        return traits;
    }
    struct traits traits = traits_of_name(record_text(record, KINETO_COLLECTIVE));
    const int64_t in = record_count(record, KINETO_IN_COUNT);
    const int64_t out = record_count(record, KINETO_OUT_COUNT);
    traits.bytes = bytes_of(in > out ? in : out, record_text(record, KINETO_TYPE));
    traits.group_size = as_rank(record_count(record, KINETO_GROUP_SIZE));
    if (record_has(record, KINETO_GROUP_NAME) || record_has(record, KINETO_GROUP_RANKS)) {
        traits.group = see_group(seen, record_text(record, KINETO_GROUP_NAME),
                                 record_text(record, KINETO_GROUP_RANKS));
    }
    /* A rank counts its sends and receives together, so their numbers do not pair them. */
    if (traits.kind < COLLECTIVE_COUNT) {
        traits.sequence = record_count(record, KINETO_SEQUENCE);
    } else if (traits.kind == KIND_SEND || traits.kind == KIND_RECV) {
        const enum field peer = traits.kind == KIND_SEND ? KINETO_DESTINATION : KINETO_SOURCE;
        traits.peer = as_rank(record_count(record, peer));
    }
    return traits;
}

/* Groups that were split from one parent may share a name, so the members count too. */
static uint64_t id_with_member(uint64_t id, int64_t member) {
    return hash_bytes(id, &member, sizeof member);
}

/* PyTorch's names are numbers or hashes. Its description is the user's word for the group. */
static const char *title_of(struct reading *reading, const char *name, const char *description) {
    if (strcmp(description, "default_pg") == 0) {
        return "default";
    }
    const bool is_described = *description && strcmp(description, "undefined") != 0;
    return reading_keep(reading, is_described ? description : name);
}

static struct group group_of_header(const struct listed_group *listed, struct reading *reading) {
    const char *name = record_text(&listed->fields, HEADER_GROUP_NAME);
    struct group group = {
        .id = hash_text(name),
        .name = title_of(reading, name, record_text(&listed->fields, HEADER_GROUP_PURPOSE)),
        .size = listed->ranks.count > 0 ? as_rank((int64_t)listed->ranks.count)
                                        : as_rank(record_count(&listed->fields, HEADER_GROUP_SIZE)),
        .place = UNKNOWN};
    FOR_EACH(number, &listed->ranks) {
        group.id = id_with_member(group.id, *number);
    }
    return group;
}

/* PyTorch shortens a long list of ranks with dots. */
static struct group group_of_key(const char *key, const char *name, struct reading *reading) {
    struct group group = {.id = hash_text(name),
                          .name = reading_keep(reading, name),
                          .size = UNKNOWN,
                          .place = UNKNOWN};
    int64_t number = 0;
    int64_t count = 0;
    const char *at = key + strspn(key, "\"[ ");
    for (const char *end; (end = decimal_parse(at, 0, &number)) != NULL; count++) {
        group.id = id_with_member(group.id, number);
        at = end + strspn(end, ", ");
    }
    if (*at == ']' && count > 0) {
        group.size = as_rank(count);
    }
    return group;
}

/* For each group that was seen, its place among the rank's, which are not yet sorted. */
static size_t *add_groups(const struct seen_groups *seen, struct reading *reading,
                          struct rank *rank) {
    struct names listed_names = {0};
    FOR_EACH(listed, &reading->document.groups) {
        const char *name = record_text(&listed->fields, HEADER_GROUP_NAME);
        if (names_add(&listed_names, name) == rank->groups.count) {
            const struct group group = group_of_header(listed, reading);
            ARRAY_ADD(&rank->groups, group);
        }
    }
    const size_t listed_count = rank->groups.count;
    size_t *places = allocated(calloc(seen->keys.texts.count + 1, sizeof *places));
    for (uint32_t i = 0; i < seen->keys.texts.count; i++) {
        const char *key = names_text(&seen->keys, i);
        const char *name = strchr(key, '\n') + 1;
        places[i] = names_add(&listed_names, name);
        if (places[i] >= listed_count) {
            const struct group group = group_of_key(key, name, reading);
            places[i] = rank->groups.count;
            ARRAY_ADD(&rank->groups, group);
        }
    }
    names_free(&listed_names);
    return places;
}

/* Whether a collective that names no group must be among all ranks. */
static bool has_no_subgroups(const struct document *document, const struct rank *rank) {
    const int64_t count = record_count(&document->distributed, HEADER_GROUP_COUNT);
    FOR_EACH(group, &rank->groups) {
        if (group->size != UNKNOWN && group->size != rank->job_size) {
            return false;
        }
    }
    return count <= 1 || count == (int64_t)document->groups.count;
}

void kineto_settle_groups(const struct seen_groups *seen, struct reading *reading,
                          struct rank *rank) {
    size_t *places = add_groups(seen, reading, rank);
    const bool is_among_all = has_no_subgroups(&reading->document, rank);
    FOR_EACH(collective, &rank->collectives) {
        struct traits *traits = &collective->traits;
        int size = UNKNOWN;
        if (traits->group) {
            const struct group *group = &rank->groups.items[places[traits->group - 1]];
            traits->group = group->id;
            size = group->size;
        }
        if (is_among_all && traits->kind != KIND_PEER_COPY) {
            const bool takes_default = !traits->group && reading->document.groups.count > 0;
            traits->group = takes_default ? rank->groups.items[0].id : traits->group;
            size = rank->job_size;
        }
        traits->group_size = traits->group_size == UNKNOWN ? size : traits->group_size;
    }
    free(places);
    rank_sort_groups(rank);
}
