/* The environment of a job's ranks. These exit if they fail. */
#pragma once

#include <stdbool.h>

void variable_set(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* An empty value counts as none. */
bool variable_is_set(const char *name);

/* Together, these set what torchrun does for a job on one host, and a secret. */
void variables_set_for_job(int rank_count);
void variables_set_for_rank(int rank, int local_rank);

/* Together, these let jax.distributed.initialize() find a job on one host. */
void variables_set_for_jax_job(int rank_count);
void variables_set_for_jax_rank(int rank, int local_rank);
