/* An NVTX tool that prints each range of a domain. The numbers below are NVTX's ABI. */
#include <stdint.h>
#include <stdio.h>

enum {
    CALLBACK_TABLE = 1,
    DOMAIN_MODULE = 5,
    RANGE_START = 2,
    RANGE_END = 3,
    RANGE_PUSH = 4,
    RANGE_POP = 5,
    DOMAIN_CREATE = 12
};

typedef void any_function(void);

struct callbacks {
    size_t size;
    int (*get_functions)(int module, any_function ****functions, unsigned *count);
};

struct attributes {
    uint32_t unused[6];
    uint64_t payload;
    int32_t message_type;
    const char *message;
};

static const void *create_domain(const char *name) {
    return name;
}

static uint64_t start(const char *domain, const struct attributes *range) {
    static uint64_t ranges;
    ranges++;
    printf("nvtx %s start %d %s %d\n", domain, (int)ranges, range->message, (int)range->payload);
    return ranges;
}

static void end(const char *domain, uint64_t range) {
    printf("nvtx %s end %d\n", domain, (int)range);
}

static int push(const char *domain, const struct attributes *range) {
    return printf("nvtx %s push %s\n", domain, range->message);
}

static int pop(const char *domain) {
    return printf("nvtx %s pop\n", domain);
}

__attribute__((visibility("default"))) int InitializeInjectionNvtx2(const void *(*get)(uint32_t));

int InitializeInjectionNvtx2(const void *(*get)(uint32_t)) {
    const struct callbacks *callbacks = get(CALLBACK_TABLE);
    any_function ***functions;
    unsigned count;
    if (!callbacks->get_functions(DOMAIN_MODULE, &functions, &count)) {
        return 0;
    }
    *functions[DOMAIN_CREATE] = (any_function *)create_domain;
    *functions[RANGE_START] = (any_function *)start;
    *functions[RANGE_END] = (any_function *)end;
    *functions[RANGE_PUSH] = (any_function *)push;
    *functions[RANGE_POP] = (any_function *)pop;
    return 1;
}
