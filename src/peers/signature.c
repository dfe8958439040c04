#include "peers/signature.h"

#include "util/text.h"

#include <inttypes.h>
#include <stdio.h>

_Static_assert(TYPE_COUNT <= 64 / 3 && KIND_COUNT <= 16 && OP_COUNT <= 16,
               "they fit a signature's shape, and the digits of signature_bytes");

struct fields {
    unsigned kind;
    unsigned type;
    unsigned op;
    unsigned root;
};

/* The remainders keep a scribbled signature inside the tables. */
static struct fields fields_of(const struct signature *signature) {
    const struct fields fields = {.kind = signature_kind(signature),
                                  .type = signature_type(signature) % TYPE_COUNT,
                                  .op = signature_op(signature) % OP_COUNT,
                                  .root = (unsigned)signature_root(signature)};
    return fields;
}

bool signature_accept(struct signature *ours, const struct signature *theirs) {
    if (ours->call != theirs->call || !signature_agrees(ours, theirs)) {
        return false;
    }
    if (!type_is_byte(signature_type(theirs))) {
        *ours = *theirs;
    }
    return true;
}

void signature_describe(const struct signature *signature, struct text *text) {
    const struct fields fields = fields_of(signature);
    const struct kind_info *kind = &kind_table[fields.kind];
    text_add(text, "%s", fields.kind >= KIND_SEND ? "transfer" : kind->name);
    if (fields.kind == KIND_BARRIER) {
        return;
    }
    text_add(text, " of %" PRIu64 " %s", signature->count, type_table[fields.type].name);
    if (kind->reduces && kind->rooted != ROOTED_NOT) {
        text_add(text, " (%s, root %u)", op_names[fields.op], fields.root);
    } else if (kind->reduces) {
        text_add(text, " (%s)", op_names[fields.op]);
    } else if (kind->rooted != ROOTED_NOT) {
        text_add(text, " (root %u)", fields.root);
    }
}

void signature_name_call(const struct signature *signature, enum kind kind, char *name,
                         size_t bytes) {
    struct text text = {0};
    text_add(&text, "%s %u (", kind >= KIND_SEND ? kind_table[kind].name : "call", signature->call);
    signature_describe(signature, &text);
    snprintf(name, bytes, "%.*s)", (int)bytes - 2, text.string);
}

const char *signature_difference(const struct signature *a, const struct signature *b) {
    const struct fields left = fields_of(a);
    const struct fields right = fields_of(b);
    if (left.kind != right.kind) {
        return "kind of collective";
    }
    if (left.op == OP_COPY ? !moved_types_match(left.type, right.type) : left.type != right.type) {
        return "type";
    }
    if (signature_bytes(a) != signature_bytes(b)) {
        return left.type == right.type ? "count" : "size";
    }
    if (left.op != right.op) {
        return "operator";
    }
    return left.root != right.root ? "root" : "order of calls";
}
