/*
 * Steps that move ranges of chunks, for algorithms that keep data in more than one place.
 *
 * Where a collective has a chunk for each rank, such an algorithm numbers the chunks in an order of
 * its own, in which those that travel together are neighbours. `ranks` then says whose each one is.
 */
#pragma once

#include "plan/builder.h"

struct range {
    int first;
    int count;
};

/* Where some chunks lie: chunk c is at c + offset in the buffer. */
struct store {
    enum place place;
    enum form form;
    int offset;
};

/* A range longer than message_chunks travels in parts. A part past its end is empty. */
int part_count(const struct plan_builder *builder, int chunk_count);
struct range part_of(const struct plan_builder *builder, struct range range, int part);

/* The input or the output, with `chunk` at its start. */
struct store input_store(int chunk);
struct store output_store(const struct plan_builder *builder, int chunk);

/* Scratch that nothing else uses. */
struct store new_scratch(struct plan_builder *builder, struct range range, enum form form);

/* The output if the range's ranks are consecutive, or else new scratch for unpack_output. */
struct store output_or_scratch(struct plan_builder *builder, const int *ranks, struct range range);

void from_store(struct plan_builder *builder, struct store store, int chunk);
void to_store(struct plan_builder *builder, struct store store, int chunk);

/* These add no step for an empty range. A send joins the latest step if that yields its data. */
void copy_range(struct plan_builder *builder, struct store from, struct range range,
                struct store to);
void send_range(struct plan_builder *builder, struct store from, struct range range, enum form form,
                int peer);
void receive_range(struct plan_builder *builder, int peer, struct range range, struct store to);

/* Receives into the same chunks of the output. More destinations may follow. */
void receive_chunks(struct plan_builder *builder, int peer, int first, int count);

/* Lays the input's chunks side by side, in the scratch from `spare` on if they are not already. */
struct store pack_input(struct plan_builder *builder, const int *ranks, struct range range,
                        int spare);

void unpack_output(struct plan_builder *builder, struct store from, const int *ranks,
                   struct range range);

/* Receives and unpacks, by way of the scratch from `spare` on if it must. */
void receive_output(struct plan_builder *builder, int peer, const int *ranks, struct range range,
                    int spare);
