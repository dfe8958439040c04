#include "plan/print.h"

#include "util/status.h"
#include "util/util.h"

#include <stdlib.h>

const char *plan_place_name(enum place place) {
    static const char *const names[] = {
        [PLACE_INPUT] = "input",           [PLACE_OUTPUT] = "output",
        [PLACE_SCRATCH] = "scratch",       [PLACE_LINK] = "link",
        [PLACE_PEER_INPUT] = "peer input", [PLACE_PEER_OUTPUT] = "peer output",
    };
    return names[place];
}

const char *plan_form_name(enum form form) {
    static const char *const names[] = {
        [FORM_INPUT] = "input",
        [FORM_PARTIAL] = "partial",
        [FORM_RESULT] = "result",
    };
    return names[form];
}

static bool has_peer(const struct plan_operand *operand) {
    return operand->place == PLACE_LINK || operand->place == PLACE_PEER_INPUT ||
           operand->place == PLACE_PEER_OUTPUT;
}

static void print_operand(FILE *file, const struct plan_operand *operand, int chunk_count) {
    enum place place = operand->place;
    if (has_peer(operand)) {
        fprintf(file, "rank %d", operand->peer);
        if (place == PLACE_LINK) {
            return;
        }
        fputs("'s ", file);
        place = place == PLACE_PEER_INPUT ? PLACE_INPUT : PLACE_OUTPUT;
    }
    fprintf(file, "%s[%d", plan_place_name(place), operand->chunk);
    if (chunk_count > 1) {
        fprintf(file, "..%d", operand->chunk + chunk_count - 1);
    }
    fputs("]", file);
}

static void print_operands(FILE *file, const struct plan_operand *operands, int count,
                           int chunk_count, const char *separator) {
    if (count == 0) {
        fputs("nothing", file);
    }
    for (int i = 0; i < count; i++) {
        fputs(i == 0 ? "" : separator, file);
        print_operand(file, &operands[i], chunk_count);
    }
}

void plan_print(FILE *file, const struct plan *plan) {
    fprintf(file, "  step  round  chunks    form     sources -> destinations\n");
    for (int i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        const struct plan_operand *destinations = plan_destinations(plan, step);
        const bool is_empty = step->chunk_count == 0;

        char chunks[32] = "-";
        if (step->chunk_count == 1) {
            snprintf(chunks, sizeof chunks, "%d", step->chunk);
        } else if (!is_empty) {
            snprintf(chunks, sizeof chunks, "%d..%d", step->chunk,
                     step->chunk + step->chunk_count - 1);
        }
        fprintf(file, "  %4d  %5d  %-8s  %-7s  ", i, step->round, chunks,
                is_empty ? "-" : plan_form_name(destinations->form));
        print_operands(file, plan_sources(plan, step), step->source_count, step->chunk_count,
                       is_empty ? ", " : " + ");
        fputs(" -> ", file);
        print_operands(file, destinations, step->destination_count, step->chunk_count, ", ");
        fputs("\n", file);
    }
}

/* Executors may round the chunks' length up for alignment, which shifts a few elements. */
static double step_elements(const struct plan *plan, const struct plan_step *step, size_t count) {
    if (!plan_splits_count(plan->shape.kind)) {
        return (double)count * step->chunk_count;
    }
    const double length = (double)divide_up(count, (size_t)plan->chunk_count);
    const double remaining = (double)count - length * step->chunk;
    const double full = length * step->chunk_count;
    if (remaining <= 0) {
        return 0;
    }
    return remaining < full ? remaining : full;
}

rondo_status plan_summarize(const struct plan *plan, rondo_type type, size_t count,
                            struct plan_summary *summary) {
    bool *is_linked = calloc((size_t)plan->shape.rank_count, sizeof *is_linked);
    if (is_linked == NULL) {
        return fail_no_memory("a plan's summary");
    }
    *summary = (struct plan_summary){.steps = plan->step_count};
    for (int i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        const double elements = step_elements(plan, step, count);
        summary->rounds = step->round + 1;
        summary->chunk_moves += step->chunk_count * (step->source_count + step->destination_count);
        for (int j = 0; j < step->source_count + step->destination_count; j++) {
            const struct plan_operand *operand = &plan_sources(plan, step)[j];
            if (!has_peer(operand) || operand->peer == plan->shape.rank) {
                continue;
            }
            const bool is_local =
                placement_shares_host(plan->shape.placement, plan->shape.rank, operand->peer);
            struct plan_traffic *traffic = is_local ? &summary->local : &summary->network;
            traffic->sent_messages += j >= step->source_count;
            traffic->links += !is_linked[operand->peer];
            is_linked[operand->peer] = true;

            const size_t width = operand->form == FORM_PARTIAL ? type_table[type].partial_bytes
                                                               : type_table[type].bytes;
            double *total =
                j < step->source_count ? &traffic->received_bytes : &traffic->sent_bytes;
            *total += elements * (double)width;
        }
    }
    free(is_linked);
    return RONDO_OK;
}
