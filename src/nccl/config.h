/* NCCL's structs that grow from release to release. */
#ifndef RONDO_NCCL_CONFIG_H
#define RONDO_NCCL_CONFIG_H

#include "nccl/mapping.h"

/* Reads an ncclConfig_t of any release, or NULL. `function` is for messages. */
ncclResult_t read_comm_config(const char *function, const ncclConfig_t *given,
                              rondo_comm_config *config);

/* Accepts NULL. No option changes a result, so the caller goes on as if there were none. */
ncclResult_t check_call_config(const char *function, const ncclCollConfig_t *given);

#endif
