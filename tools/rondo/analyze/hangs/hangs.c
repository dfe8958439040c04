/* Runs the search, and puts what it finds into words and into JSON. */
#include "rondo/analyze/hangs/hangs.h"

#include "rondo/analyze/hangs/job.h"
#include "rondo/analyze/words.h"

#include <inttypes.h>

/* ---- Sentences ---- */

static struct text list_ranks(const char *word, const struct rank_numbers *ranks) {
    struct text text = {0};
    text_add(&text, "%s%s ", word, ranks->count == 1 ? "" : "s");
    text_add_ranks(&text, ranks);
    return text;
}

static const char *has(const struct rank_numbers *ranks) {
    return ranks->count == 1 ? "has" : "have";
}

static const struct dump_group *group_of(struct cited_call cited) {
    return &cited.dump->groups.items[cited.call->group];
}

/* As "all_reduce 7 of the default group from train.py line 16". */
static struct text cite(struct cited_call cited, bool gives_size) {
    struct text text = {0};
    const struct recorded_call *call = cited.call;
    if (!call) {
        text_add(&text, "a call that is lost from the dumps");
        return text;
    }
    text_add(&text, "%s", call->name);
    if (!call->is_transfer) {
        text_add(&text, " %" PRId64, call->sequence);
    }
    const struct dump_group *group = group_of(cited);
    if (strcmp(group->description, "default_pg") == 0) {
        text_add(&text, " of the default group");
    } else {
        const bool is_described =
            *group->description && strcmp(group->description, "undefined") != 0;
        text_add(&text, " of group %.60s", is_described ? group->description : group->name);
    }
    if (gives_size) {
        text_add(&text, " with %" PRId64 " elements of %.30s", call->count, call->type);
    }
    if (call->file) {
        text_add(&text, " from %.300s line %d", call->file, call->line);
    }
    if (call->outer_file) {
        text_add(&text, " under %.300s line %d", call->outer_file, call->outer_line);
    }
    return text;
}

static void describe_absence(struct messages *findings, const struct hang *hang, const char *ranks,
                             const char *others) {
    const struct text expected = cite(hang->expected, false);
    struct text instead = {0};
    if (hang->cause == HANG_OTHER_GROUP) {
        text_add(&instead, " In a deadlock with them, rank %d waits in %s.", hang->ranks.items[0],
                 cite(hang->own, false).string);
    } else if (hang->own.call) {
        text_add(&instead, " The last call of rank %d was %s.", hang->ranks.items[0],
                 cite(hang->own, false).string);
    }
    const struct cited_call awaited = hang->expected;
    if (awaited.call && awaited.call->state == CALL_COMPLETED && awaited.dump->tells_completion) {
        text_add(&instead,
                 " But the call has completed on rank %d, so the job may only have been running "
                 "while its ranks dumped.",
                 awaited.dump->rank);
    }
    const bool is_transfer = hang->expected.call && hang->expected.call->is_transfer;
    add_message(findings, "%s %s not %s %s, which %s called.%s", ranks, has(&hang->ranks),
                is_transfer ? "answered" : "joined", expected.string, others, instead.string);
}

static bool differ_in_size_only(const struct recorded_call *a, const struct recorded_call *b) {
    return strcmp(a->name, b->name) == 0 && (a->count != b->count || strcmp(a->type, b->type) != 0);
}

static void describe(struct messages *findings, const struct hang *hang) {
    const struct rank_numbers *first =
        hang->cause == HANG_DISAGREEMENT ? &hang->rivals : &hang->ranks;
    const struct text ranks = list_ranks("Rank", first);
    const struct text others = list_ranks("rank", &hang->others);
    const bool is_mismatch = hang->cause == HANG_OTHER_CALL || hang->cause == HANG_DISAGREEMENT;
    const bool gives_size = is_mismatch && differ_in_size_only(hang->own.call, hang->expected.call);
    const struct text own = cite(hang->own, gives_size);
    const struct text expected = cite(hang->expected, gives_size);
    switch (hang->cause) {
    case HANG_OTHER_CALL:
    case HANG_DISAGREEMENT:
        add_message(findings, "%s called %s, where %s called %s.%s", ranks.string, own.string,
                    others.string, expected.string,
                    hang->cause == HANG_DISAGREEMENT ? " The dumps do not tell which is wrong."
                                                     : "");
        break;
    case HANG_NO_CALL:
    case HANG_OTHER_GROUP:
        describe_absence(findings, hang, ranks.string, others.string);
        break;
    case HANG_LONE_CALL:
        add_message(findings, "%s alone called %s, which %s %s not joined.", ranks.string,
                    own.string, others.string, has(&hang->others));
        break;
    case HANG_NO_DUMP:
        add_message(findings,
                    "%s left no dump that shows the latest calls, and may have died or frozen. The "
                    "other dumps agree.",
                    ranks.string);
        if (hang->expected.call) {
            add_message(findings, "%s waited in %s.", list_ranks("Rank", &hang->others).string,
                        expected.string);
        }
        break;
    case HANG_NOT_STARTED:
        add_message(findings,
                    "%s enqueued %s, but only the other ranks' GPUs have started it: look at the "
                    "work before it in the stream.",
                    ranks.string, expected.string);
        break;
    case HANG_INCOMPLETE:
        add_message(findings,
                    "No rank stands out: %s all called %s, which has not completed. If no rank's "
                    "dump is missing, look at the network and the GPUs.",
                    others.string, expected.string);
        break;
    }
}

static bool has_calls(const struct job *job) {
    FOR_EACH(dump, &job->dumps) {
        if ((*dump)->calls.count > 0) {
            return true;
        }
    }
    return false;
}

bool find_hangs(struct analysis *analysis) {
    struct job job = {0};
    job_build(&job, analysis);
    const bool has_dumps = job.dumps.count > 0;
    if (has_dumps) {
        job_find_mismatch(&job, &analysis->hangs);
    }
    if (has_dumps && analysis->hangs.count == 0) {
        job_find_stalls(&job, &analysis->hangs);
    }
    FOR_EACH(hang, &analysis->hangs) {
        job_find_shift(&job, hang);
        describe(&analysis->findings, hang);
    }
    if (has_dumps && !has_calls(&job)) {
        add_message(
            &analysis->findings,
            "The Flight Recorder's dumps hold no calls. Was TORCH_FR_BUFFER_SIZE set for the job?");
    } else if (has_dumps && analysis->hangs.count == 0) {
        add_message(&analysis->findings, "The Flight Recorder's dumps show no hang: their calls "
                                         "agree, and none is known to be waiting.");
    }
    if (job.missing.count > 0) {
        add_message(&analysis->warnings, "only %zu of %d ranks have a dump. Missing: %s",
                    job.dumps.count, job.size, list_ranks("rank", &job.missing).string);
    }
    job_free(&job);
    return has_dumps;
}

/* ---- JSON ---- */

static void write_ranks(FILE *file, const char *key, const struct rank_numbers *ranks) {
    fprintf(file, ", \"%s\": [", key);
    FOR_EACH(rank, ranks) {
        fprintf(file, "%s%d", rank == ranks->items ? "" : ", ", *rank);
    }
    fputc(']', file);
}

static void write_call(FILE *file, const char *key, struct cited_call cited) {
    const struct recorded_call *call = cited.call;
    fprintf(file, ",\n   \"%s\": ", key);
    if (!call) {
        fputs("null", file);
        return;
    }
    fprintf(file, "{\"rank\": %d, \"name\": ", cited.dump->rank);
    print_json_string(file, call->name);
    fputs(", \"group\": ", file);
    print_json_string(file, group_of(cited)->name);
    if (call->is_transfer) {
        fputs(", \"sequence\": null", file);
    } else {
        fprintf(file, ", \"sequence\": %" PRId64, call->sequence);
    }
    if (call->file) {
        fputs(", \"file\": ", file);
        print_json_string(file, call->file);
        fprintf(file, ", \"line\": %d}", call->line);
    } else {
        fputs(", \"file\": null, \"line\": null}", file);
    }
}

#define CAUSE_WORD(constant, word) [constant] = (word),

void write_hangs(FILE *file, const struct hangs *hangs) {
    static const char *const words[] = {FOR_EACH_HANG_CAUSE(CAUSE_WORD)};
    fputc('[', file);
    FOR_EACH(hang, hangs) {
        fprintf(file, "%s\n  {\"cause\": \"%s\"", hang == hangs->items ? "" : ",",
                words[hang->cause]);
        write_ranks(file, "ranks", &hang->ranks);
        write_ranks(file, "other_ranks", &hang->others);
        write_call(file, "call", hang->own);
        write_call(file, "other_call", hang->expected);
        fputc('}', file);
    }
    fputc(']', file);
}

void hangs_free(struct hangs *hangs) {
    FOR_EACH(hang, hangs) {
        ARRAY_FREE(&hang->ranks);
        ARRAY_FREE(&hang->others);
        ARRAY_FREE(&hang->rivals);
    }
    ARRAY_FREE(hangs);
}
