/* The benchmark's backend for any library with the NCCL interface. */
#ifndef RONDO_BENCH_NCCL_H
#define RONDO_BENCH_NCCL_H

#include "rondo/bench/contender.h"
#include "rondo/bench/library.h"

/* The contender has its lanes, and no communicator yet. */
struct contender *nccl_contender_create(struct worker *worker, const struct library *library);
void nccl_contender_destroy(struct contender *contender);

/* The whole team calls these three, in this order, for each communicator. */
void nccl_share_id(struct contender *contender);
void nccl_connect(struct contender *contender);
void nccl_disconnect(struct contender *contender);

#endif
