/* NCCL's settings for RDMA, as UCX's. */
#ifndef RONDO_UCX_OPTIONS_H
#define RONDO_UCX_OPTIONS_H

/* Sets a UCX_ variable for each NCCL_ one that is set, unless the user has. Gives a net_result. */
int options_translate(void);

#endif
