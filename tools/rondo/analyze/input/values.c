#include "rondo/analyze/input/values.h"

#include "rondo/analyze/input/record.h"

struct value tree_new_list(struct tree *tree, enum value_type type) {
    struct value_list *list = NEW(struct value_list);
    ARRAY_ADD(&tree->lists, list);
    tree->value_count += VALUES_OF_LIST - 1;
    return (struct value){.type = type, .list = list};
}

static const char *terminated(struct tree *tree, const char *bytes, size_t count) {
    ARRAY_RESERVE(&tree->scratch, count + 1);
    memcpy(tree->scratch.items, bytes, count);
    tree->scratch.items[count] = 0;
    return tree->scratch.items;
}

struct value tree_new_text(struct tree *tree, const char *bytes, size_t count) {
    const uint32_t name = names_add(tree->texts, terminated(tree, bytes, count));
    return (struct value){.type = VALUE_TEXT, .text = names_text(tree->texts, name)};
}

bool tree_has_room(struct tree *tree, struct scanner *scanner) {
    if (++tree->value_count > MOST_VALUES) {
        scanner_fail(scanner, "it has more values than the limit of %d", MOST_VALUES);
    }
    return tree->value_count <= MOST_VALUES;
}

static struct value value_of_word(const char *word) {
    int64_t number = strcmp(word, "true") == 0;
    const bool is_number = number || strcmp(word, "false") == 0 || decimal_parse(word, 0, &number);
    return (struct value){.type = is_number ? VALUE_NUMBER : VALUE_NONE, .number = number};
}

/* The scanner limits the depth. */
static struct value read_json(struct tree *tree, struct scanner *scanner, enum token token) {
    if (token == TOKEN_STRING) {
        return tree_new_text(tree, scanner->text, scanner->length);
    }
    if (token == TOKEN_WORD) {
        return value_of_word(terminated(tree, scanner->text, scanner->length));
    }
    const bool is_map = token == TOKEN_OBJECT;
    const struct value value = tree_new_list(tree, is_map ? VALUE_MAP : VALUE_LIST);
    struct values *items = &value.list->values;
    while (!tree->is_cut) {
        token = !is_map                 ? scan_element(scanner)
                : items->count % 2 == 0 ? scan_key(scanner)
                                        : scan_value(scanner);
        if (token == TOKEN_CLOSE) {
            return value;
        }
        tree->is_cut = !is_value(token) || !tree_has_room(tree, scanner);
        if (!tree->is_cut) {
            const struct value item = read_json(tree, scanner, token);
            ARRAY_ADD(items, item);
        }
    }
    value.list->is_cut = true;
    return value;
}

void tree_read_json(struct tree *tree, struct scanner *scanner, enum token token) {
    tree->root = read_json(tree, scanner, token);
}

void tree_free(struct tree *tree) {
    FOR_EACH(list, &tree->lists) {
        ARRAY_FREE(&(*list)->values);
        free(*list);
    }
    ARRAY_FREE(&tree->lists);
    ARRAY_FREE(&tree->scratch);
}
