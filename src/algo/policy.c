/*
 * RONDO_ALGO, NCCL_ALGO and NCCL_PROTO share NCCL's grammar:
 *
 *     setting = [list] { ";" collective ":" list }
 *     list    = ["^"] word { "," word }
 *
 * A list names what is allowed or, after ^, what is not. One with a collective in front replaces
 * the general list for that collective. Case, underscores and spaces do not matter.
 */
#include "algo/algo.h"
#include "base/status.h"
#include "base/util.h"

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
                                          COUNT_OF(rondo_algorithms)};
static const struct grammar nccl_algo = {"NCCL_ALGO", nccl_algorithms, COUNT_OF(nccl_algorithms)};
static const struct grammar nccl_proto = {"NCCL_PROTO", nccl_protocols, COUNT_OF(nccl_protocols)};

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

static rondo_status find_word(const struct grammar *grammar, const char *text, unsigned *bits) {
    char known[SETTING_TEXT_BYTES] = "";
    for (size_t i = 0; i < grammar->word_count; i++) {
        if (same_word(text, grammar->words[i].name)) {
            *bits = grammar->words[i].bits;
            return RONDO_OK;
        }
        const size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i == 0 ? "" : ", ",
                 grammar->words[i].name);
    }
    return fail(RONDO_ERROR_ARGUMENT, "%s: \"%s\" is not one of %s", grammar->variable, text,
                known);
}

static rondo_status parse_list(const struct grammar *grammar, char *list, unsigned *allowed) {
    list += strspn(list, " \t");
    const bool inverted = *list == '^';
    char *rest = NULL;
    const char *word = strtok_r(list + inverted, ",", &rest);
    if (word == NULL) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: a list is empty", grammar->variable);
    }
    unsigned named = 0;
    for (; word != NULL; word = strtok_r(NULL, ",", &rest)) {
        unsigned bits = 0;
        RETURN_IF_FAILED(find_word(grammar, word, &bits));
        named |= bits;
    }
    *allowed = inverted ? ~named : named;
    return RONDO_OK;
}

static rondo_status parse_entry(const struct grammar *grammar, char *entry, bool is_first,
                                unsigned allowed[COLLECTIVE_COUNT]) {
    char *colon = strchr(entry, ':');
    if (colon == NULL) {
        if (!is_first) {
            return fail(RONDO_ERROR_ARGUMENT,
                        "%s: only the first list may lack a collective, but \"%s\" has none",
                        grammar->variable, entry);
        }
        RETURN_IF_FAILED(parse_list(grammar, entry, &allowed[0]));
        for (int kind = 1; kind < COLLECTIVE_COUNT; kind++) {
            allowed[kind] = allowed[0];
        }
        return RONDO_OK;
    }

    *colon = '\0';
    for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
        if (same_word(entry, kind_table[kind].name)) {
            return parse_list(grammar, colon + 1, &allowed[kind]);
        }
    }
    return fail(RONDO_ERROR_ARGUMENT, "%s: \"%s\" is not a collective", grammar->variable, entry);
}

/* Changes `allowed` only for the collectives that the setting speaks of. */
static rondo_status parse_setting(const struct grammar *grammar, const char *setting,
                                  unsigned allowed[COLLECTIVE_COUNT]) {
    char text[SETTING_TEXT_BYTES];
    snprintf(text, sizeof text, "%s", setting);

    bool is_first = true;
    char *rest = NULL;
    for (char *entry = strtok_r(text, ";", &rest); entry; entry = strtok_r(NULL, ";", &rest)) {
        if (*skip_filler(entry) != '\0') {
            RETURN_IF_FAILED(parse_entry(grammar, entry, is_first, allowed));
            is_first = false;
        }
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
