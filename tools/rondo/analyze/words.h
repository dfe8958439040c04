/* Numbers, ranks and activities as the reports word them. */
#pragma once

#include "rondo/analyze/analysis.h"
#include "util/text.h"

struct words {
    char text[32];
};

/* As "1.5 MiB". An unknown size is "-". */
struct words size_in_words(int64_t bytes);
struct words time_in_words(int64_t time);

double percent(double part, double whole);

/* A name from a trace, shortened if it is long. It still needs print_for_terminal. */
void text_add_name(struct text *text, const char *name);

/* As "rank 3", or by its file if its number is a guess. It has a capital if the text is empty. */
void text_add_rank(struct text *text, const struct rank *rank);

/* As "0, 1 and 4 to 7". The numbers are in order, and a long list is cut short. */
void text_add_ranks(struct text *text, const struct rank_numbers *numbers);

/* As "steps 2 to 4", from their places among the rank's steps. */
void text_add_steps(struct text *text, const struct rank *rank, const struct rank_numbers *places);

/* As "the gap before aten::mm". */
void text_add_activity(struct text *text, const struct activity *activity);

/* "work", "annotation" or "gap". */
const char *activity_kind_name(enum activity_kind kind);

/* As "tp (ranks 0 to 7)". */
void text_add_group(struct text *text, const struct group_figures *group);

/* The places of the steps in which a straggler was late. The caller frees the list. */
struct rank_numbers late_steps(const struct rank *rank);

/* In order. The caller frees the list. */
struct rank_numbers straggler_numbers(const struct analysis *analysis);
