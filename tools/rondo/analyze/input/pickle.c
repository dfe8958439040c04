/*
 * Python's pickles, protocols 2 to 5. Only the opcodes that build plain data are known, so nothing
 * is ever imported or called.
 */
#include "rondo/analyze/input/values.h"

/* The names are those of Python's pickletools. */
enum opcode {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    APPENDS = 'e',
    BINGET = 'h',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    SHORT_BINUNICODE = 0x8c,
    MEMOIZE = 0x94,
    FRAME = 0x95
};

/* The bytes of the little-endian number that follows each opcode. */
static const uint8_t argument_bytes[UINT8_MAX + 1] = {
    [BINBYTES] = 4, [SHORT_BINBYTES] = 1, [BINFLOAT] = 8,    [BININT] = 4, [BININT1] = 1,
    [BININT2] = 2,  [BINUNICODE] = 4,     [BINGET] = 1,      [BINPUT] = 1, [LONG_BINGET] = 4,
    [PROTO] = 1,    [LONG1] = 1,          [LONG_BINPUT] = 4, [FRAME] = 8,  [SHORT_BINUNICODE] = 1};

struct machine {
    struct tree *tree;
    struct scanner *scanner;
    struct values stack;
    ARRAY(size_t) marks; /* heights of the stack */
    struct values memo;
};

bool is_pickle(const struct scanner *scanner) {
    const unsigned char *at = (const unsigned char *)scanner->next;
    return at[0] == PROTO && at[1] >= 2 && at[1] <= 5;
}

static uint64_t little_endian(const char *bytes, size_t count) {
    uint64_t number = 0;
    memcpy(&number, bytes, count);
    return number;
}

/* The functions that return a bool say whether to go on. */
static bool refuse(struct machine *machine, const char *why) {
    scanner_fail(machine->scanner, "the pickle is damaged: %s", why);
    return false;
}

static bool push(struct machine *machine, struct value value) {
    ARRAY_ADD(&machine->stack, value);
    return true;
}

static bool push_number(struct machine *machine, int64_t number) {
    return push(machine, (struct value){.type = VALUE_NUMBER, .number = number});
}

static bool push_long(struct machine *machine, size_t count) {
    const char *bytes = scan_bytes(machine->scanner, count);
    if (!bytes || count > sizeof(int64_t)) {
        return bytes && push(machine, (struct value){.type = VALUE_NONE});
    }
    const bool is_negative = count > 0 && count < sizeof(int64_t) && bytes[count - 1] & 0x80;
    const uint64_t sign = is_negative ? UINT64_MAX << 8 * count : 0;
    return push_number(machine, (int64_t)(little_endian(bytes, count) | sign));
}

static bool push_text(struct machine *machine, size_t count) {
    const char *bytes = scan_bytes(machine->scanner, count);
    return bytes && push(machine, tree_new_text(machine->tree, bytes, count));
}

/* The height below which the stack may not be touched. */
static size_t floor_of(const struct machine *machine) {
    return machine->marks.count > 0 ? machine->marks.items[machine->marks.count - 1] : 0;
}

/* Returns how many values lay above the mark, or SIZE_MAX if there is none. */
static size_t pop_mark(struct machine *machine) {
    if (machine->marks.count == 0) {
        return SIZE_MAX;
    }
    return machine->stack.count - machine->marks.items[--machine->marks.count];
}

static void move_top(struct machine *machine, size_t count, struct value_list *list) {
    machine->stack.count -= count;
    /* Most lists are filled at once, and need no room to grow. */
    if (count > 0 && !list->values.items) {
        list->values.items = allocated(calloc(count, sizeof(struct value)));
        list->values.capacity = count;
    }
    for (size_t i = 0; i < count; i++) {
        ARRAY_ADD(&list->values, machine->stack.items[machine->stack.count + i]);
    }
}

static bool make_tuple(struct machine *machine, size_t count) {
    if (count > machine->stack.count - floor_of(machine)) {
        return refuse(machine, "a tuple lacks its items");
    }
    const struct value tuple = tree_new_list(machine->tree, VALUE_LIST);
    move_top(machine, count, tuple.list);
    return push(machine, tuple);
}

/* What lies under the top `count` values, or else a VALUE_NONE. */
static struct value under(const struct machine *machine, size_t count) {
    return count < machine->stack.count - floor_of(machine)
               ? machine->stack.items[machine->stack.count - count - 1]
               : (struct value){.type = VALUE_NONE};
}

static bool extend(struct machine *machine, enum value_type type, size_t count) {
    const struct value target = under(machine, count);
    if (target.type != type || (type == VALUE_MAP && count % 2 != 0)) {
        return refuse(machine, "items lack their list or dictionary");
    }
    move_top(machine, count, target.list);
    return true;
}

/* Picklers number what they remember from 0, with no gaps. */
static bool remember(struct machine *machine, size_t index) {
    if (index > machine->memo.count || machine->stack.count == 0) {
        return refuse(machine, "its memo has a gap");
    }
    ARRAY_RESERVE(&machine->memo, 1);
    machine->memo.count += index == machine->memo.count;
    machine->memo.items[index] = machine->stack.items[machine->stack.count - 1];
    return true;
}

static bool execute(struct machine *machine, enum opcode opcode, uint64_t argument) {
    switch (opcode) {
    case PROTO:
    case FRAME:
        return true;
    case MARK:
        ARRAY_ADD(&machine->marks, machine->stack.count);
        return true;
    case NONE:
    case BINFLOAT:
        return push(machine, (struct value){.type = VALUE_NONE});
    case NEWTRUE:
    case NEWFALSE:
        return push_number(machine, opcode == NEWTRUE);
    case BININT:
    case BININT1:
    case BININT2:
        return push_number(machine, (int32_t)argument);
    case LONG1:
        return push_long(machine, argument);
    case BINUNICODE:
    case SHORT_BINUNICODE:
    case BINBYTES:
    case SHORT_BINBYTES:
        return push_text(machine, argument);
    case EMPTY_DICT:
        return push(machine, tree_new_list(machine->tree, VALUE_MAP));
    case EMPTY_LIST:
    case EMPTY_TUPLE:
        return make_tuple(machine, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return make_tuple(machine, opcode - TUPLE1 + 1);
    case TUPLE:
        return make_tuple(machine, pop_mark(machine));
    case APPEND:
    case APPENDS:
        return extend(machine, VALUE_LIST, opcode == APPEND ? 1 : pop_mark(machine));
    case SETITEM:
    case SETITEMS:
        return extend(machine, VALUE_MAP, opcode == SETITEM ? 2 : pop_mark(machine));
    case BINPUT:
    case LONG_BINPUT:
    case MEMOIZE:
        return remember(machine, opcode == MEMOIZE ? machine->memo.count : argument);
    case BINGET:
    case LONG_BINGET:
        return argument < machine->memo.count ? push(machine, machine->memo.items[argument])
                                              : refuse(machine, "it recalls what it never stored");
    default:
        scanner_fail(machine->scanner,
                     "the pickle holds more than plain data (opcode 0x%02x), and is not run",
                     opcode);
        return false;
    }
}

/* Gives the lists and dictionaries that were being filled what had been read for them. */
static void close_marks(struct machine *machine) {
    while (machine->marks.count > 0) {
        const size_t count = pop_mark(machine);
        const struct value target = under(machine, count);
        if (target.type == VALUE_LIST || target.type == VALUE_MAP) {
            move_top(machine, count, target.list);
            target.list->is_cut = true;
        } else {
            machine->stack.count -= count;
        }
    }
}

void tree_read_pickle(struct tree *tree, struct scanner *scanner) {
    struct machine machine = {.tree = tree, .scanner = scanner};
    tree->is_cut = true;
    for (const char *at; tree_has_room(tree, scanner) && (at = scan_bytes(scanner, 1)) != NULL;) {
        const uint8_t opcode = (uint8_t)*at;
        /* A crash can leave zeros in place of a file's end. */
        if (opcode == STOP || opcode == 0) {
            tree->is_cut = opcode != STOP;
            break;
        }
        at = scan_bytes(scanner, argument_bytes[opcode]);
        if (!at || !execute(&machine, opcode, little_endian(at, argument_bytes[opcode]))) {
            break;
        }
    }
    close_marks(&machine);
    if (machine.stack.count > 0) {
        tree->root = machine.stack.items[0];
    }
    ARRAY_FREE(&machine.stack);
    ARRAY_FREE(&machine.marks);
    ARRAY_FREE(&machine.memo);
}
