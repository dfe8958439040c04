/*
 * RONDO_ALGO, NCCL_ALGO and NCCL_PROTO share NCCL's grammar:
 *
 *     setting = [list] { ";" collective ":" list }
 *     list    = ["^"] word { "," word }
 *
 * A list names what is allowed or, after ^, what is not. One with a collective in front replaces
 * the general list for that collective. Case, underscores and spaces do not matter. NCCL also takes
 * an empty list, and stray colons.
 */
#include "algo/algo.h"
#include "util/log.h"
#include "util/text.h"
#include "util/util.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

_Static_assert(ALGO_ALL <= UINT16_MAX, "struct algo_policy needs a bit for each algorithm");

struct word {
    const char *name;
    unsigned bits;
};

struct grammar {
    const char *variable;
    const struct word *words;
    size_t word_count;
    bool is_nccls;
};

enum {
    PROTOCOL_LL = 1,
    PROTOCOL_LL128 = 2,
    PROTOCOL_SIMPLE = 4
};

#define ALGORITHM_WORD(constant, name) {#name, 1U << (constant)},
static const struct word rondo_algorithms[] = {FOR_EACH_ALGORITHM(ALGORITHM_WORD)};

static const struct word nccl_algorithms[] = {
    {"Ring", 1U << ALGO_RING},
    {"Tree", 1U << ALGO_TREE},
    {"CollnetChain", 0},
    {"CollnetDirect", 0},
    {"NVLS", 0},
    {"NVLSTree", 0},
    {"PAT", 0},
};

static const struct word nccl_protocols[] = {
    {"LL", PROTOCOL_LL},
    {"LL128", PROTOCOL_LL128},
    {"Simple", PROTOCOL_SIMPLE},
};

static const struct grammar rondo_algo = {"RONDO_ALGO", rondo_algorithms,
                                          COUNT_OF(rondo_algorithms), false};
static const struct grammar nccl_algo = {"NCCL_ALGO", nccl_algorithms, COUNT_OF(nccl_algorithms),
                                         true};
static const struct grammar nccl_proto = {"NCCL_PROTO", nccl_protocols, COUNT_OF(nccl_protocols),
                                          true};

static const char *skip_filler(const char *text) {
    return text + strspn(text, "_ \t");
}

static bool same_word(const char *a, const char *b) {
    for (;; a++, b++) {
        a = skip_filler(a);
        b = skip_filler(b);
        if (tolower((unsigned char)*a) != tolower((unsigned char)*b)) {
            return false;
        }
        if (*a == '\0') {
            return true;
        }
    }
}

static bool find_word(const struct grammar *grammar, const char *text, unsigned *bits,
                      struct text *why) {
    for (size_t i = 0; i < grammar->word_count; i++) {
        if (same_word(text, grammar->words[i].name)) {
            *bits = grammar->words[i].bits;
            return true;
        }
    }
    text_add(why, "\"%s\" is not one of ", text);
    for (size_t i = 0; i < grammar->word_count; i++) {
        text_add(why, "%s%s", i == 0 ? "" : ", ", grammar->words[i].name);
    }
    return false;
}

static bool parse_list(const struct grammar *grammar, char *list, unsigned *allowed,
                       struct text *why) {
    list += strspn(list, " \t");
    const bool inverted = *list == '^';
    char *rest = NULL;
    const char *word = strtok_r(list + inverted, ",", &rest);
    if (word == NULL && !grammar->is_nccls) {
        text_add(why, "a list is empty");
        return false;
    }
    unsigned named = 0;
    for (; word != NULL; word = strtok_r(NULL, ",", &rest)) {
        unsigned bits = 0;
        if (!find_word(grammar, word, &bits, why)) {
            return false;
        }
        named |= bits;
    }
    *allowed = inverted ? ~named : named;
    return true;
}

static bool parse_general_list(const struct grammar *grammar, char *list,
                               unsigned allowed[COLLECTIVE_COUNT], struct text *why) {
    const bool parsed = parse_list(grammar, list, &allowed[0], why);
    for (int kind = 1; kind < COLLECTIVE_COUNT; kind++) {
        allowed[kind] = allowed[0];
    }
    return parsed;
}

static bool parse_entry(const struct grammar *grammar, char *entry, bool is_first,
                        unsigned allowed[COLLECTIVE_COUNT], struct text *why) {
    char *rest = entry;
    char *head = grammar->is_nccls ? strtok_r(entry, ":", &rest) : strsep(&rest, ":");
    if (head == NULL) {
        return true;
    }
    char *list = grammar->is_nccls ? strtok_r(NULL, ":", &rest) : rest;
    if (list == NULL && is_first) {
        return parse_general_list(grammar, head, allowed, why);
    }
    if (list == NULL) {
        text_add(why, "only the first list may lack a collective, but \"%s\" has none", head);
        return false;
    }
    for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
        if (same_word(head, kind_table[kind].name)) {
            return parse_list(grammar, list, &allowed[kind], why);
        }
    }
    text_add(why, "\"%s\" is not a collective", head);
    return false;
}

/* Changes `allowed` only for the collectives that a well-formed setting speaks of. */
static rondo_status parse_setting(const struct grammar *grammar, const char *setting,
                                  unsigned allowed[COLLECTIVE_COUNT]) {
    char text[SETTING_LIST_BYTES];
    snprintf(text, sizeof text, "%s", setting);
    unsigned parsed[COLLECTIVE_COUNT];
    memcpy(parsed, allowed, sizeof parsed);

    struct text why = {0};
    bool is_first = true;
    bool is_well_formed = true;
    char *rest = NULL;
    for (char *entry = strtok_r(text, ";", &rest); entry && is_well_formed;
         entry = strtok_r(NULL, ";", &rest)) {
        if (*skip_filler(entry) != '\0') {
            is_well_formed = parse_entry(grammar, entry, is_first, parsed, &why);
            is_first = false;
        }
    }
    if (is_well_formed) {
        memcpy(allowed, parsed, sizeof parsed);
    } else if (grammar->is_nccls) {
        log_once(LOG_WARN, "ignoring %s: %s", grammar->variable, why.string);
    } else {
        return fail(RONDO_ERROR_ARGUMENT, "%s: %s", grammar->variable, why.string);
    }
    return RONDO_OK;
}

rondo_status algo_policy_parse(const struct settings *settings, struct algo_policy *policy) {
    unsigned algorithms[COLLECTIVE_COUNT];
    unsigned protocols[COLLECTIVE_COUNT];
    for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
        algorithms[kind] = ~0U;
        protocols[kind] = ~0U;
    }
    RETURN_IF_FAILED(parse_setting(&nccl_algo, settings->nccl_algo, algorithms));
    RETURN_IF_FAILED(parse_setting(&rondo_algo, settings->algo, algorithms));
    RETURN_IF_FAILED(parse_setting(&nccl_proto, settings->proto, protocols));

    for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
        policy->algorithms[kind] = (uint16_t)(algorithms[kind] & ALGO_ALL);
        policy->inline_payload[kind] = (protocols[kind] & (PROTOCOL_LL | PROTOCOL_LL128)) != 0;
    }
    policy->never_relays = settings->pxn_disable;
    return RONDO_OK;
}
