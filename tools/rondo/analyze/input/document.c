#include "rondo/analyze/input/document.h"

enum token document_reject(struct document *document, struct scanner *scanner, const char *why) {
    document->is_foreign |= scanner->error.length == 0;
    return scanner_fail(scanner, "not a trace: %s", why);
}

static enum token read_events(struct document *document, struct scanner *scanner) {
    const int depth = scanner->depth;
    document->has_event_array = true;
    for (bool is_first = true;; is_first = false) {
        enum token token = scan_event(scanner);
        if (token == TOKEN_CLOSE || token == TOKEN_END) {
            return token;
        }
        if (is_first && token != TOKEN_OBJECT) {
            return document_reject(document, scanner, "its array does not hold events");
        }
        if (token != TOKEN_OBJECT ||
            document->read_event(scanner, document->context) != TOKEN_CLOSE) {
            if (document->damaged_events++ == 0) {
                document->first_damage_offset = scanner_offset(scanner);
            }
            scan_recover(scanner, depth);
        }
    }
}

static enum token read_ranks(struct listed_group *group, struct scanner *scanner) {
    struct record rank = {0};
    enum token token;
    while (is_value(token = scan_element(scanner)) &&
           (token = record_read_value(&rank, HEADER_RANK, scanner, token)) == TOKEN_CLOSE) {
        ARRAY_ADD(&group->ranks, record_count(&rank, HEADER_RANK));
        record_clear(&rank);
    }
    ARRAY_FREE(&rank.texts);
    return token;
}

static enum token read_group(struct document *document, struct scanner *scanner) {
    struct listed_group group = {0};
    enum token token;
    while ((token = scan_key(scanner)) == TOKEN_STRING) {
        const enum field field = record_find_field(scanner, SCOPE_HEADER);
        token = scan_value(scanner);
        token = field == HEADER_GROUP_RANKS && token == TOKEN_ARRAY
                    ? read_ranks(&group, scanner)
                    : record_read_value(&group.fields, field, scanner, token);
        if (token != TOKEN_CLOSE) {
            break;
        }
    }
    ARRAY_ADD(&document->groups, group);
    return token;
}

static enum token read_groups(struct document *document, struct scanner *scanner) {
    enum token token;
    while (is_value(token = scan_element(scanner))) {
        token = token == TOKEN_OBJECT ? read_group(document, scanner) : scan_rest(scanner, token);
        if (token != TOKEN_CLOSE) {
            break;
        }
    }
    return token;
}

static enum token read_header(struct document *document, struct record *record,
                              struct scanner *scanner) {
    const bool is_outermost = record == &document->header;
    enum token token;
    while ((token = scan_key(scanner)) == TOKEN_STRING) {
        const enum field field = record_find_field(scanner, SCOPE_HEADER);
        token = scan_value(scanner);
        if (is_outermost && field == HEADER_MERGED) {
            token = document_reject(document, scanner, "it is the output of --merge");
        } else if (is_outermost && field == HEADER_EVENTS && token == TOKEN_ARRAY) {
            token = read_events(document, scanner);
        } else if (field == HEADER_DISTRIBUTED && token == TOKEN_OBJECT) {
            token = read_header(document, &document->distributed, scanner);
        } else if (field == HEADER_OWN && token == TOKEN_OBJECT) {
            token = read_header(document, &document->own, scanner);
        } else if (!is_outermost && (field == HEADER_COMMS || field == HEADER_GROUPS) &&
                   token == TOKEN_ARRAY) {
            token = read_groups(document, scanner);
        } else {
            token = record_read_value(record, field, scanner, token);
        }
        if (token != TOKEN_CLOSE) {
            break;
        }
    }
    return token;
}

void document_read(struct document *document, struct scanner *scanner, enum token token) {
    if (token == TOKEN_END) {
        document_reject(document, scanner, "it is empty");
        return;
    }
    if (token == TOKEN_ARRAY) {
        token = read_events(document, scanner);
    } else if (token == TOKEN_OBJECT) {
        token = read_header(document, &document->header, scanner);
    }
    document->is_cut = token == TOKEN_END;
    if (!document->has_event_array) {
        document_reject(document, scanner,
                        token == TOKEN_JUNK ? "it is not JSON" : "it has no traceEvents array");
    }
}

void document_free(struct document *document) {
    ARRAY_FREE(&document->header.texts);
    ARRAY_FREE(&document->distributed.texts);
    ARRAY_FREE(&document->own.texts);
    FOR_EACH(group, &document->groups) {
        ARRAY_FREE(&group->fields.texts);
        ARRAY_FREE(&group->ranks);
    }
    ARRAY_FREE(&document->groups);
}
