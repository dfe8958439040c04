#include "rondo/analyze/hangs/dump.h"

#include "rondo/analyze/folder/folder.h"
#include "rondo/analyze/input/values.h"
#include "util/util.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    SNIFFED_BYTES = 64 << 10,
    LONGEST_NAME = 60,
    /* A pickle can name the same data any number of times, so reading it has a budget of steps. */
    STEPS_PER_BYTE = 64,
    LEAST_STEPS = 1 << 20
};

struct reader {
    struct dump *dump;
    int64_t steps_left;
    struct names group_names; /* numbered as the dump's groups are */
    struct names habits;
    struct value statuses;
    uint64_t previous_call; /* a hash */
};

/* ---- Values, of which any may be absent or of the wrong type ---- */

static bool spend(struct reader *reader, size_t steps) {
    reader->steps_left -= (int64_t)steps;
    return reader->steps_left >= 0;
}

static struct values items_of(struct reader *reader, struct value value, enum value_type type) {
    return value.type == type && spend(reader, value.list->values.count) ? value.list->values
                                                                         : (struct values){0};
}

static struct value member(struct reader *reader, struct value map, const char *key) {
    const struct values items = items_of(reader, map, VALUE_MAP);
    for (size_t i = 0; i + 1 < items.count; i += 2) {
        const struct value *name = &items.items[i];
        if (name->type == VALUE_TEXT && *name->text == *key && strcmp(name->text, key) == 0) {
            return name[1];
        }
    }
    return (struct value){.type = VALUE_NONE};
}

static struct value item(struct reader *reader, struct value list, size_t index) {
    const struct values items = items_of(reader, list, VALUE_LIST);
    return index < items.count ? items.items[index] : (struct value){.type = VALUE_NONE};
}

static const char *text_of(struct reader *reader, struct value value) {
    return value.type == VALUE_TEXT && reader->steps_left >= 0 && spend(reader, strlen(value.text))
               ? value.text
               : "";
}

/* From 0 up, or UNKNOWN. The JSON has some numbers in quotes. */
static int64_t count_of(struct reader *reader, struct value value) {
    int64_t number = value.type == VALUE_NUMBER ? value.number : UNKNOWN;
    if (value.type == VALUE_TEXT && !decimal_parse(text_of(reader, value), 0, &number)) {
        return UNKNOWN;
    }
    return number < 0 || number > LATEST_TIME ? UNKNOWN : number;
}

/* ---- Groups ---- */

static uint32_t find_group(struct reader *reader, const char *name, const char *description) {
    const uint32_t index = names_add(&reader->group_names, name);
    if (index == reader->dump->groups.count) {
        ARRAY_ADD(&reader->dump->groups, (struct dump_group){.name = name,
                                                             .description = description,
                                                             .ranks = "",
                                                             .last_enqueued = UNKNOWN});
    }
    return index;
}

static void read_groups(struct reader *reader, struct value config) {
    const struct values items = items_of(reader, config, VALUE_MAP);
    for (size_t i = 0; i + 1 < items.count; i += 2) {
        const struct value fields = items.items[i + 1];
        const uint32_t index = find_group(reader, text_of(reader, items.items[i]),
                                          text_of(reader, member(reader, fields, "desc")));
        const char *ranks = text_of(reader, member(reader, fields, "ranks"));
        reader->dump->groups.items[index].ranks = strpbrk(ranks, "0123456789") ? ranks : "";
    }
}

/* The statuses go by an id that only the entries tie to a group. */
static void read_status(struct reader *reader, struct value entry, struct dump_group *group) {
    char id[24];
    snprintf(id, sizeof id, "%" PRId64, count_of(reader, member(reader, entry, "pg_id")));
    const struct value status = member(reader, reader->statuses, id);
    group->last_enqueued = count_of(reader, member(reader, status, "last_enqueued_collective"));
}

/* ---- Entries ---- */

/* The length of the path up to the end of its last folder named torch, or 0. */
static size_t torch_folder_length(const char *file) {
    const char *end = starts_with(file, "torch/") ? file + strlen("torch/") : file;
    for (const char *at = file; (at = strstr(at, "/torch/")) != NULL; at++) {
        end = at + strlen("/torch/");
    }
    return (size_t)(end - file);
}

static bool is_installed(const char *file) {
    return strstr(file, "/site-packages/") || strstr(file, "/dist-packages/");
}

/* The innermost frame shows where PyTorch is, since a user's folder may be named torch too. */
static void read_source(struct reader *reader, struct value entry, struct recorded_call *call) {
    const struct values frames = items_of(reader, member(reader, entry, "frames"), VALUE_LIST);
    const char *innermost = NULL;
    size_t torch_length = 0;
    bool has_left_torch = false;
    FOR_EACH(frame, &frames) {
        const char *file = text_of(reader, member(reader, *frame, "filename"));
        const int line = as_rank(count_of(reader, member(reader, *frame, "line")));
        if (!*file) {
            continue;
        }
        if (!innermost) {
            innermost = call->file = file;
            call->line = line;
            torch_length = torch_folder_length(file);
        }
        if (torch_length > 0 && strncmp(file, innermost, torch_length) == 0) {
            continue;
        }
        if (!has_left_torch) {
            call->file = file;
            call->line = line;
        }
        if (!is_installed(file)) {
            call->outer_file = has_left_torch ? file : NULL;
            call->outer_line = line;
            return;
        }
        has_left_torch = true;
    }
}

/* In the other collectives, each rank may have a count of its own. */
static bool has_common_count(int kind, const char *name) {
    return kind == KIND_ALL_REDUCE || kind == KIND_BROADCAST || kind == KIND_REDUCE ||
           ((kind == KIND_ALL_GATHER || kind == KIND_REDUCE_SCATTER) &&
            (strstr(name, "_base") || strstr(name, "_single")));
}

static int64_t count_elements(struct reader *reader, struct value shapes) {
    const struct values tensors = items_of(reader, shapes, VALUE_LIST);
    int64_t sum = 0;
    FOR_EACH(tensor, &tensors) {
        const struct values dimensions = items_of(reader, *tensor, VALUE_LIST);
        int64_t count = 1;
        FOR_EACH(dimension, &dimensions) {
            count = multiply_sizes(count, count_of(reader, *dimension));
        }
        if (count == UNKNOWN) {
            return UNKNOWN;
        }
        sum = add_times(sum, count);
    }
    return sum;
}

static void read_sizes(struct reader *reader, struct value entry, struct recorded_call *call) {
    const int kind = traits_of_name(call->name).kind;
    const int64_t inputs = count_elements(reader, member(reader, entry, "input_sizes"));
    if (has_common_count(kind, call->name)) {
        call->count = inputs;
        call->type = text_of(reader, item(reader, member(reader, entry, "input_dtypes"), 0));
    }
    /* With more than one element, the ranks' shares may differ. */
    if (kind == KIND_ALL_GATHER && inputs > 0 && (inputs == 1 || *call->type)) {
        const int64_t outputs = count_elements(reader, member(reader, entry, "output_sizes"));
        reader->dump->groups.items[call->group].size = outputs / inputs;
    }
}

/* Such as nccl:all_reduce, or nccl:send 0->1 and nccl:recv 1<-0, which end in the peer. */
static void read_name(struct reader *reader, const char *whole, struct recorded_call *call) {
    const char *colon = strchr(whole, ':');
    const char *name = colon ? colon + 1 : whole;
    const char *arrow = strstr(name, "->") ? strstr(name, "->") : strstr(name, "<-");
    int64_t peer = UNKNOWN;
    call->peer = arrow && decimal_parse(arrow + 2, 0, &peer) ? as_rank(peer) : UNKNOWN;
    char *word = allocated(strndup(name, min_size(strcspn(name, " "), LONGEST_NAME)));
    call->name = names_text(&reader->dump->texts, names_add(&reader->dump->texts, word));
    call->is_transfer |= strcmp(word, "send") == 0 || starts_with(word, "recv");
    free(word);
}

static void note_habit(struct reader *reader, struct recorded_call *call) {
    char facts[128];
    snprintf(facts, sizeof facts, "%p %p %d %u %d %" PRId64, (const void *)call->name,
             (const void *)call->file, call->line, call->group, call->peer, call->count);
    const uint64_t hash = hash_text(facts);
    char pair[40];
    snprintf(pair, sizeof pair, "%" PRIx64 " %" PRIx64, reader->previous_call, hash);
    const size_t known = reader->habits.texts.count;
    call->is_habit = names_add(&reader->habits, pair) < known;
    reader->previous_call = hash;
}

/* Returns whether it is an entry. */
static bool read_entry(struct reader *reader, struct value entry) {
    struct dump *dump = reader->dump;
    const char *name = text_of(reader, member(reader, entry, "profiling_name"));
    const char *state = text_of(reader, member(reader, entry, "state"));
    struct recorded_call call = {
        .type = "",
        .sequence = count_of(reader, member(reader, entry, "collective_seq_id")),
        .time = count_of(reader, member(reader, entry, "time_created_ns")),
        .order = (uint32_t)dump->calls.count,
        .state = strcmp(state, "completed") == 0 ? CALL_COMPLETED
                 : strcmp(state, "started") == 0 ? CALL_STARTED
                                                 : CALL_SCHEDULED,
        .is_transfer = count_of(reader, member(reader, entry, "is_p2p")) == 1};
    if (!*name || call.sequence == UNKNOWN) {
        return false;
    }
    const struct value group = member(reader, entry, "process_group");
    call.group = find_group(reader, text_of(reader, item(reader, group, 0)),
                            text_of(reader, item(reader, group, 1)));
    if (dump->groups.items[call.group].last_enqueued == UNKNOWN) {
        read_status(reader, entry, &dump->groups.items[call.group]);
    }
    read_name(reader, name, &call);
    read_source(reader, entry, &call);
    read_sizes(reader, entry, &call);
    if (call.count == UNKNOWN) {
        return false;
    }
    dump->groups.items[call.group].call_count++;
    note_habit(reader, &call);
    dump->lacks_oldest |=
        call.order == 0 && count_of(reader, member(reader, entry, "record_id")) > 0;
    dump->tells_completion |= call.state != CALL_SCHEDULED;
    call.is_retired = count_of(reader, member(reader, entry, "retired")) == 1;
    ARRAY_ADD(&dump->calls, call);
    return true;
}

static int by_group(const void *left, const void *right) {
    const struct recorded_call *a = left;
    const struct recorded_call *b = right;
    ORDER_BY(a->group, b->group);
    ORDER_BY(a->is_transfer, b->is_transfer);
    ORDER_BY(a->is_transfer ? 0 : a->sequence, b->is_transfer ? 0 : b->sequence);
    ORDER_BY(a->order, b->order);
    return 0;
}

static void arrange_calls(struct dump *dump) {
    ARRAY_SORT(&dump->calls, by_group);
    FOR_EACH(call, &dump->calls) {
        /* A backend with no events of its own leaves every call scheduled, and only retires it. */
        if (!dump->tells_completion && call->is_retired) {
            call->state = CALL_COMPLETED;
        }
        struct dump_group *group = &dump->groups.items[call->group];
        if (call == dump->calls.items || call[-1].group != call->group) {
            group->first_call = (size_t)(call - dump->calls.items);
        }
        group->collective_count += !call->is_transfer;
        dump->last_call = call->order + 1 == dump->calls.count ? call : dump->last_call;
    }
}

/* ---- The file ---- */

bool is_dump(const struct scanner *scanner, enum token token) {
    static const char *const keys[] = {"\"collective_seq_id\"", "\"pg_status\"",
                                       "\"comm_lib_version\""};
    if (token != TOKEN_OBJECT) {
        return token == TOKEN_JUNK && is_pickle(scanner);
    }
    const size_t bytes = min_size((size_t)(scanner->end - scanner->next), SNIFFED_BYTES);
    if (memmem(scanner->next, bytes, "\"traceEvents\"", strlen("\"traceEvents\""))) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (memmem(scanner->next, bytes, keys[i], strlen(keys[i]))) {
            return true;
        }
    }
    return false;
}

/* Returns whether the tree is of a dump. A failure goes to the scanner's error. */
static bool read_tree(struct input *input, struct scanner *scanner, struct value root) {
    struct reader reader = {.dump = input->dump,
                            .steps_left =
                                LEAST_STEPS + STEPS_PER_BYTE * (int64_t)scanner_offset(scanner)};
    const struct value config = member(&reader, root, "pg_config");
    const struct value list = member(&reader, root, "entries");
    reader.statuses = member(&reader, root, "pg_status");
    read_groups(&reader, config);
    int64_t unusable = 0;
    const struct values entries = items_of(&reader, list, VALUE_LIST);
    FOR_EACH(entry, &entries) {
        const bool is_cut = entry->type == VALUE_MAP && entry->list->is_cut;
        unusable += !is_cut && !read_entry(&reader, *entry);
    }
    arrange_calls(input->dump);
    if (reader.steps_left < 0) {
        scanner_fail(scanner, "the pickle repeats its data more than %d times over",
                     STEPS_PER_BYTE);
    } else if (unusable > 0 && !input->dump->is_cut) {
        add_message(&input->warnings,
                    "entries left out, as they lack a name, a number or a size: %" PRId64,
                    unusable);
        input->dump->is_cut = true;
    }
    names_free(&reader.group_names);
    names_free(&reader.habits);
    return config.type == VALUE_MAP || input->dump->calls.count > 0;
}

void dump_read(struct input *input, struct scanner *scanner, enum token token) {
    struct dump *dump = input->dump = NEW(struct dump);
    struct tree tree = {.texts = &dump->texts};
    if (token == TOKEN_OBJECT) {
        tree_read_json(&tree, scanner, token);
    } else {
        tree_read_pickle(&tree, scanner);
    }
    dump->path = input->path;
    dump->rank = rank_of_dump(input->path);
    dump->is_cut = tree.is_cut;
    if (!read_tree(input, scanner, tree.root)) {
        scanner_fail(scanner, tree.is_cut ? "it is cut off before anything of use"
                                          : "it is no dump of PyTorch's Flight Recorder");
    }
    if (dump->rank == UNKNOWN) {
        scanner_fail(scanner,
                     "a dump does not say its rank, so its name must end in that, as in trace_3");
    }
    if (scanner->error.length > 0) {
        add_message(input->is_named ? &input->errors : &input->warnings, "%s%s",
                    input->is_named ? "" : "skipped: ", scanner->error.string);
        dump_free(dump);
        input->dump = NULL;
    } else if (tree.is_cut) {
        add_message(&input->warnings,
                    "it is cut off at offset %" PRIu64 ", so its latest calls are lost",
                    scanner_offset(scanner));
    }
    tree_free(&tree);
}

void dump_free(struct dump *dump) {
    if (dump) {
        names_free(&dump->texts);
        ARRAY_FREE(&dump->groups);
        ARRAY_FREE(&dump->calls);
        free(dump);
    }
}
