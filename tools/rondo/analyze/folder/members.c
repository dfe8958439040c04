#include "rondo/analyze/folder/folder.h"

/* ---- Rondo's traces give each rank's own place in each of its groups ---- */

struct seat {
    uint64_t group_id;
    int place;
    int number;
};

NAMED_ARRAY(seats, struct seat);

static int by_group_and_place(const void *left, const void *right) {
    const struct seat *a = left;
    const struct seat *b = right;
    ORDER_BY(a->group_id, b->group_id);
    ORDER_BY(a->place, b->place);
    return 0;
}

/* A peer whose trace is missing is known only in a group that is the whole job. */
static int peer_of(const struct seats *seats, const struct rank *rank,
                   const struct traits *traits) {
    const struct seat wanted = {.group_id = traits->group, .place = traits->peer};
    const struct seat *seat = ARRAY_SEARCH(seats, &wanted, by_group_and_place);
    if (seat) {
        return seat->number;
    }
    const struct group *group = rank_find_group(rank, traits->group);
    const bool is_job = !group || (group->size == rank->job_size && group->place == rank->number);
    return is_job ? traits->peer : UNKNOWN;
}

static void find_by_places(struct ranks *ranks) {
    struct seats seats = {0};
    FOR_EACH(rank, ranks) {
        FOR_EACH(group, &rank->groups) {
            if (rank->trace->format->gives_places && group->place != UNKNOWN) {
                ARRAY_ADD(&seats, (struct seat){group->id, group->place, rank->number});
            }
        }
    }
    ARRAY_SORT(&seats, by_group_and_place);
    FOR_EACH(rank, ranks) {
        FOR_EACH(collective, &rank->collectives) {
            if (rank->trace->format->gives_places && collective->traits.peer != UNKNOWN) {
                collective->traits.peer = peer_of(&seats, rank, &collective->traits);
            }
        }
    }
    ARRAY_FREE(&seats);
}

/* ---- XLA's traces give all replica groups of an operation ---- */

/* Each replica group gets a series of its own. Returns whether there are several. */
static bool find_replica_groups(struct rank *rank) {
    bool has_several = false;
    int *indices = allocated(calloc(rank->groups.count + 1, sizeof *indices));
    FOR_EACH(group, &rank->groups) {
        const int index = hlo_group_of(group->name, rank->number);
        indices[group - rank->groups.items] = index == UNKNOWN ? -1 - rank->number : index;
        has_several |= index != 0;
    }
    FOR_EACH(collective, &rank->collectives) {
        const struct group *group = rank_find_group(rank, collective->traits.group);
        collective->traits.series += group ? (uint32_t)indices[group - rank->groups.items] : 0;
    }
    free(indices);
    return has_several;
}

void find_members(struct analysis *analysis) {
    find_by_places(&analysis->ranks);
    bool has_subgroups = false;
    FOR_EACH(rank, &analysis->ranks) {
        has_subgroups |= rank->trace->format == &xla_format && find_replica_groups(rank);
    }
    if (has_subgroups) {
        add_message(&analysis->warnings,
                    "the numbers in XLA's replica groups are taken to be ranks: if the mesh orders "
                    "its devices differently, the wrong ranks are compared");
    }
}
