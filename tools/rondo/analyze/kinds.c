#include "rondo/analyze/analysis.h"

#include "util/util.h"

#include <string.h>

struct word {
    const char *letters;
    int value;
};

bool matches_pattern(const struct patterns *patterns, const char *name) {
    FOR_EACH(pattern, patterns) {
        if (regexec(pattern, name, 0, NULL, 0) == 0) {
            return true;
        }
    }
    return false;
}

/* These run for most letters of most names, and the C library's would look up the locale. */
static inline bool is_lower(char character) {
    return character >= 'a' && character <= 'z';
}

static inline bool is_upper(char character) {
    return character >= 'A' && character <= 'Z';
}

static inline int lowered(char character) {
    return is_upper(character) ? character - 'A' + 'a' : character;
}

/* Ignores case and separators, so "allreduce" is spelt by All_Reduce. Returns the end, or NULL. */
static inline const char *spells(const char *at, const char *letters) {
    for (; *letters; letters++) {
        if (lowered(*at++) != *letters) {
            return NULL;
        }
        at += letters[1] && (*at == '_' || *at == '-');
    }
    return at;
}

static inline bool starts_word(const char *name, size_t at) {
    return at == 0 || (is_lower(name[at - 1]) ? is_upper(name[at]) : !is_upper(name[at - 1]));
}

/* Only where a word starts: small_gather is no all-gather. */
static bool mentions_any(const char *name, size_t length, const char *const *words, size_t count) {
    for (size_t at = 0; at < length; at++) {
        for (size_t i = starts_word(name, at) ? 0 : count; i < count; i++) {
            if (spells(name + at, words[i])) {
                return true;
            }
        }
    }
    return false;
}

/* Up to the template arguments or parameters, which may name anything. */
static size_t function_name_length(const char *name) {
    static const char unnamed[] = "(anonymous namespace)";
    size_t length = strcspn(name, "<(");
    while (starts_with(name + length, unnamed)) {
        length += strlen(unnamed);
        length += strcspn(name + length, "<(");
    }
    return length;
}

bool is_communication_kernel(const char *name) {
    static const char *const words[] = {
        "rccl",
        "msccl",
        "hccl",
        "oneccl",
        "nvshmem",
        "allreduce",
        "allgather",
        "reducescatter",
        "alltoall",
        "crossdevicereduce",
        "quickreduce",
        "userbuffers",
        "kuserbuffers",
        "dpsk::ep::",
        "deepep::",
        "hybridep::",
        "uccl::",
        "mori::",
        "namespace)::dispatchkernel",
        "namespace)::combinekernel",
        "moecomm::",
        "moea2a",
        "a2adispatch",
        "a2acombine",
        "epdispatch",
        "epcombine",
        "internode::",
        "internodell::",
        "intranode::",
        "symmetricmemory::",
    };
    static const char *const nccl = "nccl";
    /* Inductor names a fused kernel after every operation that fed it. */
    return !starts_with(name, "triton_") &&
           (mentions_any(name, function_name_length(name), words, COUNT_OF(words)) ||
            mentions_any(name, strlen(name), &nccl, 1));
}

/* Whether the name is one of the words, followed by its end or one of `ends`. */
static bool is_one_of(const char *name, const char *const *words, size_t count, const char *ends) {
    const int first = lowered(*name);
    for (size_t i = 0; i < count; i++) {
        const char *end = *words[i] == first ? spells(name, words[i]) : NULL;
        if (end && strchr(ends, *end)) {
            return true;
        }
    }
    return false;
}

bool is_paddle_communication(const char *operator_name) {
    static const char *const parts[] = {
        "allreduce", "allgather", "reducescatter", "alltoall", "cbroadcast", "creduce", "rpc"};
    /* Whole names: broadcast_tensors is local. */
    static const char *const wholes[] = {"broadcast", "barrier", "sendv2",      "recvv2",
                                         "psend",     "precv",   "partialsend", "partialrecv"};
    return mentions_any(operator_name, strlen(operator_name), parts, COUNT_OF(parts)) ||
           is_one_of(operator_name, wholes, COUNT_OF(wholes), " ");
}

bool is_peer_copy(const char *name) {
    return strcasestr(name, "PtoP") || strcasestr(name, "P2P");
}

bool is_xla_collective(const char *operation) {
    static const char *const words[] = {
        "allreduce",
        "allgather",
        "reducescatter",
        "alltoall",
        "raggedalltoall",
        "collectivepermute",
        "collectivebroadcast",
        "ppermute",
        "psum",
        "psuminvariant",
        "psumscatter",
        "pmax",
        "pmin",
        "allgatherinvariant",
        "send",
        "recv",
        "asynccollective",
    };
    return is_one_of(operation, words, COUNT_OF(words), ".- ");
}

bool is_xla_copy(const char *operation) {
    static const char *const words[] = {"copy"};
    return is_one_of(operation, words, COUNT_OF(words), ".-");
}

bool is_xla_control_flow(const char *operation) {
    static const char *const words[] = {"while", "call", "closedcall", "conditional", "cond"};
    return is_one_of(operation, words, COUNT_OF(words), ".");
}

static int first_mentioned(const char *name, const struct word *words, size_t count, int absent) {
    const size_t length = function_name_length(name);
    for (size_t i = 0; i < count; i++) {
        if (mentions_any(name, length, &words[i].letters, 1)) {
            return words[i].value;
        }
    }
    return absent;
}

struct traits traits_of_name(const char *name) {
    static const struct word kinds[] = {
        {"reducescatter", KIND_REDUCE_SCATTER},
        {"psumscatter", KIND_REDUCE_SCATTER},
        {"allreduce", KIND_ALL_REDUCE},
        {"crossdevicereduce", KIND_ALL_REDUCE},
        {"psum", KIND_ALL_REDUCE},
        {"pmax", KIND_ALL_REDUCE},
        {"pmin", KIND_ALL_REDUCE},
        {"allgather", KIND_ALL_GATHER},
        {"alltoall", KIND_ALL_TO_ALL},
        {"a2a", KIND_ALL_TO_ALL},
        {"epdispatch", KIND_ALL_TO_ALL},
        {"epcombine", KIND_ALL_TO_ALL},
        {"sendrecv", KIND_SEND_RECV},
        {"permute", KIND_SEND_RECV},
        {"ppermute", KIND_SEND_RECV},
        {"broadcast", KIND_BROADCAST},
        {"barrier", KIND_BARRIER},
        {"gather", KIND_GATHER},
        {"scatter", KIND_SCATTER},
        {"reduce", KIND_REDUCE},
        {"send", KIND_SEND},
        {"recv", KIND_RECV},
    };
    return (struct traits){.kind =
                               (int16_t)first_mentioned(name, kinds, COUNT_OF(kinds), KIND_OTHER),
                           .group_size = UNKNOWN,
                           .bytes = UNKNOWN,
                           .sequence = UNKNOWN,
                           .peer = UNKNOWN};
}

const char *kind_name(int kind) {
    if (kind < KIND_COUNT) {
        return kind_table[kind].name;
    }
    return kind == KIND_SEND_RECV ? "send_recv" : kind == KIND_PEER_COPY ? "peer_copy" : "other";
}

int64_t multiply_sizes(int64_t a, int64_t b) {
    int64_t product = 0;
    return a < 0 || b < 0 || __builtin_mul_overflow(a, b, &product) ? UNKNOWN : product;
}

int64_t bytes_of(int64_t count, const char *type) {
    /* The first that the type contains decides. */
    static const struct word sizes[] = {
        {"complexdouble", 16},
        {"complex<double", 16},
        {"complexhalf", 4},
        {"complex", 8},
        {"float8", 1},
        {"int8", 1},
        {"16", 2},
        {"64", 8},
        {"half", 2},
        {"short", 2},
        {"double", 8},
        {"long", 8},
        {"float", 4},
        {"int", 4},
        {"char", 1},
        {"byte", 1},
        {"bool", 1},
    };
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        if (strcasestr(type, sizes[i].letters)) {
            return multiply_sizes(count, sizes[i].value);
        }
    }
    return UNKNOWN;
}
