#include "rondo/analyze/hangs/job.h"

#include "rondo/analyze/formats/format.h"

enum {
    MOST_RANKS = 1 << 20
};

/* Reads on in a list such as [0, 1]. Returns where to go on, or NULL at its end. */
static const char *next_rank(const char *at, int *rank) {
    int64_t number = 0;
    at = decimal_parse(at + strspn(at, "[, "), 0, &number);
    *rank = (int)number;
    return at && number >= 0 && number < MOST_RANKS ? at : NULL;
}

/* ---- One dump for each rank ---- */

/* The size of the default group, or else the limit. */
static int most_ranks_of(const struct dump *dump) {
    int count = 0;
    FOR_EACH(group, &dump->groups) {
        if (*group->name && strcmp(group->description, "default_pg") == 0) {
            int rank = 0;
            for (const char *at = group->ranks; (at = next_rank(at, &rank)) != NULL;) {
                count = rank < count ? count : rank + 1;
            }
        }
    }
    return count > 0 ? count : MOST_RANKS;
}

/* A rank may have dumped several times, or in both forms. */
static int best_first(const void *left, const void *right) {
    const struct dump *a = *(const struct dump *const *)left;
    const struct dump *b = *(const struct dump *const *)right;
    ORDER_BY(a->rank, b->rank);
    ORDER_BY(b->last_call ? b->last_call->time : 0, a->last_call ? a->last_call->time : 0);
    ORDER_BY(a->is_cut, b->is_cut);
    ORDER_BY(b->last_call && b->last_call->file, a->last_call && a->last_call->file);
    return strcmp(a->path, b->path);
}

static void choose_dumps(struct job *job, struct analysis *analysis) {
    FOR_EACH(input, &analysis->inputs) {
        if (input->dump && input->dump->rank >= most_ranks_of(input->dump)) {
            add_message(&analysis->warnings, "%s: skipped: its name must end in a rank below %d",
                        input->path, most_ranks_of(input->dump));
        } else if (input->dump) {
            ARRAY_ADD(&job->dumps, input->dump);
        }
    }
    ARRAY_SORT(&job->dumps, best_first);
    size_t kept = 0;
    FOR_EACH(dump, &job->dumps) {
        const struct dump *best = kept > 0 ? job->dumps.items[kept - 1] : NULL;
        if (best && best->rank == (*dump)->rank) {
            add_message(&analysis->warnings, "%s: skipped: %s is a later or fuller dump of rank %d",
                        (*dump)->path, best->path, best->rank);
        } else {
            job->dumps.items[kept++] = *dump;
        }
    }
    job->dumps.count = kept;
}

static int rank_against_dump(const void *rank, const void *dump) {
    ORDER_BY(*(const int *)rank, (*(const struct dump *const *)dump)->rank);
    return 0;
}

const struct dump *job_find_dump(const struct job *job, int rank) {
    const struct dump *const *dump = ARRAY_SEARCH(&job->dumps, &rank, rank_against_dump);
    return dump ? *dump : NULL;
}

static struct progress progress_of(const struct job *job, int rank) {
    return (struct progress){.rank = rank, .dump = job_find_dump(job, rank)};
}

/* ---- Groups ---- */

static void grow_job(struct job *job, int64_t size) {
    job->size = size > job->size && size <= MOST_RANKS ? (int)size : job->size;
}

/* One rank's mention of a group. */
struct mention {
    const struct dump *dump;
    const struct dump_group *group;
};

NAMED_ARRAY(mentions, struct mention);

/* Groups that were split from one parent may share a name. Those that list no ranks come last. */
static int by_name_and_ranks(const void *left, const void *right) {
    const struct mention *a = left;
    const struct mention *b = right;
    const int name = strcmp(a->group->name, b->group->name);
    ORDER_BY(name, 0);
    const int ranks = strcmp(b->group->ranks, a->group->ranks);
    ORDER_BY(ranks, 0);
    ORDER_BY(a->dump->rank, b->dump->rank);
    return 0;
}

static struct mentions list_mentions(struct job *job) {
    struct mentions mentions = {0};
    FOR_EACH(dump, &job->dumps) {
        grow_job(job, (*dump)->rank + 1);
        FOR_EACH(group, &(*dump)->groups) {
            grow_job(job, group->size);
            /* In some versions, Gloo lists its latest group only, and with no name. */
            if (*group->name || group->call_count > 0) {
                ARRAY_ADD(&mentions, (struct mention){*dump, group});
                continue;
            }
            int rank = 0;
            for (const char *at = group->ranks; (at = next_rank(at, &rank)) != NULL;) {
                grow_job(job, rank + 1);
            }
        }
    }
    ARRAY_SORT(&mentions, by_name_and_ranks);
    return mentions;
}

static void add_group(struct job *job, const struct dump_group *first) {
    struct job_group group = {.name = first->name,
                              .is_default = strcmp(first->description, "default_pg") == 0,
                              .are_members_known = *first->ranks};
    int rank = 0;
    for (const char *at = first->ranks; (at = next_rank(at, &rank)) != NULL;) {
        grow_job(job, rank + 1);
        ARRAY_ADD(&group.members, progress_of(job, rank));
    }
    ARRAY_ADD(&job->groups, group);
}

/* Returns whether the group lists the rank. */
static bool seat(struct job_group *group, const struct mention *mention) {
    /* Most groups list all ranks in order. */
    const size_t rank = (size_t)mention->dump->rank;
    for (size_t i = 0; i < group->members.count; i++) {
        struct progress *member = &group->members.items[(rank + i) % group->members.count];
        if (member->dump == mention->dump) {
            member->recorded = mention->group;
            return true;
        }
    }
    return false;
}

/* The mentions have one name. */
static void add_groups(struct job *job, const struct mention *mentions, size_t count,
                       struct messages *warnings) {
    const size_t first = job->groups.count;
    size_t listed_end = first;
    for (const struct mention *mention = mentions; mention < mentions + count; mention++) {
        const char *ranks = mention->group->ranks;
        if (*ranks && (mention == mentions || strcmp(ranks, mention[-1].group->ranks) != 0)) {
            add_group(job, mention->group);
            listed_end++;
        }
        bool is_seated = false;
        for (size_t i = *ranks ? listed_end - 1 : first; i < listed_end && !is_seated; i++) {
            is_seated = seat(&job->groups.items[i], mention);
        }
        if (!is_seated && !*ranks) {
            if (job->groups.count == listed_end) {
                add_group(job, mention->group);
            }
            const struct progress member = {
                .rank = mention->dump->rank, .dump = mention->dump, .recorded = mention->group};
            ARRAY_ADD(&job->groups.items[listed_end].members, member);
        } else if (!is_seated && mention->group->call_count > 0) {
            add_message(warnings,
                        "%s: its name says rank %d, but it has calls in group %.80s, which lacks "
                        "that rank",
                        mention->dump->path, mention->dump->rank, mention->group->name);
        }
    }
}

/* Every rank is in the default group, whether or not it has called anything there. */
static void complete_default_group(const struct job *job, struct job_group *group) {
    struct job_group whole = {.name = group->name, .is_default = true, .are_members_known = true};
    ARRAY_RESERVE(&whole.members, (size_t)job->size);
    for (int rank = 0; rank < job->size; rank++) {
        ARRAY_ADD(&whole.members, progress_of(job, rank));
    }
    FOR_EACH(member, &group->members) {
        whole.members.items[member->rank] = *member;
    }
    ARRAY_FREE(&group->members);
    *group = whole;
}

/* ---- Progress ---- */

struct recorded_calls collectives_of(const struct progress *member) {
    const struct dump_group *recorded = member->recorded;
    if (!recorded || recorded->collective_count == 0) {
        return (struct recorded_calls){0};
    }
    return (struct recorded_calls){member->dump->calls.items + recorded->first_call,
                                   recorded->collective_count};
}

static bool has_status(const struct progress *member) {
    return member->last > 0 && member->recorded->last_enqueued != UNKNOWN;
}

/*
 * A pickle has its groups' statuses before its calls, so they outlive a cut. Each backend counts
 * there in its own way, and the whole dumps show how.
 */
static void place_cut_dumps(struct job_group *group) {
    int64_t offset = 0;
    bool has_offset = false;
    FOR_EACH(member, &group->members) {
        if (member->is_exact && has_status(member)) {
            const int64_t own = member->last - member->recorded->last_enqueued;
            if (has_offset && own != offset) {
                return;
            }
            offset = own;
            has_offset = true;
        }
    }
    FOR_EACH(member, &group->members) {
        if (has_offset && !member->is_exact && has_status(member)) {
            const int64_t last = member->recorded->last_enqueued + offset;
            member->is_exact = last >= member->last;
            member->last = max_time(last, member->last);
        }
    }
}

static void find_progress(struct job_group *group) {
    FOR_EACH(member, &group->members) {
        const struct recorded_calls calls = collectives_of(member);
        const struct dump *dump = member->dump;
        member->last = calls.count > 0 ? calls.items[calls.count - 1].sequence : 0;
        member->is_exact = dump && !dump->is_cut && (calls.count > 0 || !dump->lacks_oldest);
    }
    place_cut_dumps(group);
}

void job_build(struct job *job, struct analysis *analysis) {
    choose_dumps(job, analysis);
    struct mentions mentions = list_mentions(job);
    for (size_t first = 0, end = 0; first < mentions.count; first = end) {
        const char *name = mentions.items[first].group->name;
        while (end < mentions.count && strcmp(mentions.items[end].group->name, name) == 0) {
            end++;
        }
        add_groups(job, &mentions.items[first], end - first, &analysis->warnings);
    }
    ARRAY_FREE(&mentions);
    bool has_default = false;
    FOR_EACH(group, &job->groups) {
        if (group->is_default && !group->are_members_known && !has_default) {
            complete_default_group(job, group);
            has_default = true;
        }
        find_progress(group);
    }
    for (int rank = 0; rank < job->size; rank++) {
        if (!job_find_dump(job, rank)) {
            ARRAY_ADD(&job->missing, rank);
        }
    }
}

void job_free(struct job *job) {
    FOR_EACH(group, &job->groups) {
        ARRAY_FREE(&group->members);
    }
    ARRAY_FREE(&job->groups);
    ARRAY_FREE(&job->dumps);
    ARRAY_FREE(&job->missing);
}
