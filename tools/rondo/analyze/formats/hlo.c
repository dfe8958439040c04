/*
 * Sizes and groups from the text of an HLO instruction, such as
 * %a = f32[5,8]{1,0} all-reduce(f32[5,8]{1,0} %b), replica_groups={{0,1},{2,3}}, to_apply=%add
 */
#include "rondo/analyze/formats/format.h"

#include <ctype.h>

enum {
    MOST_DIMENSIONS = 16,
    MOST_DEVICES = 1 << 20
};

struct numbers {
    int64_t items[MOST_DIMENSIONS];
    int count;
    int64_t product; /* or UNKNOWN */
};

/* Reads a list such as [2,4] or (1,0). Returns its end, or NULL. */
static const char *parse_numbers(const char *at, const char *brackets, struct numbers *numbers) {
    *numbers = (struct numbers){.product = 1};
    if (*at++ != brackets[0]) {
        return NULL;
    }
    while (*at != brackets[1]) {
        int64_t number = 0;
        at = numbers->count < MOST_DIMENSIONS ? decimal_parse(at, 0, &number) : NULL;
        if (!at || number < 0) {
            return NULL;
        }
        numbers->items[numbers->count++] = number;
        numbers->product = multiply_sizes(numbers->product, number);
        at += *at == ',';
    }
    return at + 1;
}

/* The type's first number is its bits, as in bf16 and f8e4m3. Only pred has none. */
static int64_t array_bytes(const char *type, const char *dimensions) {
    struct numbers shape;
    int64_t bits = 8;
    const char *digits = type + strcspn(type, "0123456789[");
    if (digits < dimensions) {
        bits = strtol(digits, NULL, 10);
    }
    const int64_t all_bits =
        parse_numbers(dimensions, "[]", &shape) ? multiply_sizes(shape.product, bits) : UNKNOWN;
    return all_bits == UNKNOWN ? UNKNOWN : all_bits / 8;
}

int64_t hlo_bytes(const char *instruction) {
    int64_t result = 0;
    int64_t operands = 0;
    int64_t *sum = &result;
    int depth = 0; /* of parentheses, once the operands have begun */
    const char *word = strstr(instruction, " = ");
    for (const char *at = word; at && *at && (sum == &result || depth > 0); at++) {
        if (*at == '{') {
            at = strchr(at, '}'); /* a layout */
        } else if (*at == '[') {
            const int64_t bytes = array_bytes(word, at);
            at = bytes == UNKNOWN ? NULL : at;
            *sum = add_times(*sum, bytes);
        } else if (*at == '(' && (sum == &operands || at > word)) {
            sum = &operands;
            depth++;
        } else if (*at == ')') {
            depth -= sum == &operands;
        }
        if (!at) {
            return UNKNOWN;
        }
        word = isalnum((unsigned char)*at) ? word : at + 1;
    }
    return sum == &operands ? max_time(result, operands) : UNKNOWN;
}

const char *hlo_find_groups(const char *instruction, size_t *length) {
    static const char key[] = "replica_groups=";
    const char *groups = strstr(instruction, key);
    groups = groups ? groups + strlen(key) : "";
    *length = starts_with(groups, "{}") ? 0 : strcspn(groups, " ");
    *length -= *length > 0 && groups[*length - 1] == ',';
    return groups;
}

/*
 * [4,2]<=[2,4]T(1,0) stands for the numbers from 0 on in the shape [2,4], transposed, and cut into
 * four groups of two.
 */
struct iota {
    struct numbers groups;
    struct numbers shape;
    struct numbers order;
};

static bool parse_iota(const char *at, struct iota *iota) {
    at = parse_numbers(at, "[]", &iota->groups);
    at = at && starts_with(at, "<=") ? parse_numbers(at + 2, "[]", &iota->shape) : NULL;
    if (!at || iota->groups.count != 2 || iota->groups.product != iota->shape.product ||
        iota->shape.product <= 0 || iota->shape.product > MOST_DEVICES) {
        return false;
    }
    iota->order.count = iota->shape.count;
    for (int i = 0; i < iota->order.count; i++) {
        iota->order.items[i] = i;
    }
    if (*at == 'T' && !parse_numbers(at + 1, "()", &iota->order)) {
        return false;
    }
    unsigned seen = 0;
    for (int i = 0; i < iota->order.count; i++) {
        seen |= iota->order.items[i] < iota->shape.count ? 1U << iota->order.items[i] : 0;
    }
    return iota->order.count == iota->shape.count && seen == (1U << iota->shape.count) - 1;
}

/* How far apart the devices are that differ by one in this dimension. */
static int64_t stride_of(const struct iota *iota, int64_t dimension) {
    int64_t stride = 1;
    for (int64_t i = dimension + 1; i < iota->shape.count; i++) {
        stride *= iota->shape.items[i];
    }
    return stride;
}

static int64_t position_of(const struct iota *iota, int device) {
    int64_t position = 0;
    for (int i = 0; i < iota->order.count; i++) {
        const int64_t dimension = iota->order.items[i];
        const int64_t extent = iota->shape.items[dimension];
        position = position * extent + device / stride_of(iota, dimension) % extent;
    }
    return position;
}

struct listed {
    int size;
    bool has_device;
};

/* Reads one group of {{0,1},{2,3}}, after its brace. Returns the start of the next, or NULL. */
static const char *parse_group(const char *at, int device, struct listed *group) {
    int64_t member = 0;
    *group = (struct listed){0};
    for (const char *end; (end = decimal_parse(at, 0, &member)) != NULL; at = end + (*end == ',')) {
        group->size++;
        group->has_device |= member == device;
    }
    return starts_with(at, "},{") ? at + 3 : NULL;
}

int hlo_group_size(const char *groups) {
    struct iota iota;
    if (parse_iota(groups, &iota)) {
        return (int)iota.groups.items[1];
    }
    struct listed first = {0};
    if (starts_with(groups, "{{")) {
        parse_group(groups + 2, 0, &first);
    }
    return first.size > 0 ? first.size : UNKNOWN;
}

int hlo_group_of(const char *groups, int device) {
    struct iota iota;
    if (parse_iota(groups, &iota) && device < iota.shape.product) {
        return (int)(position_of(&iota, device) / iota.groups.items[1]);
    }
    const char *at = starts_with(groups, "{{") ? groups + 2 : NULL;
    for (int index = 0; at; index++) {
        struct listed group;
        at = parse_group(at, device, &group);
        if (group.has_device) {
            return index;
        }
    }
    return UNKNOWN;
}
