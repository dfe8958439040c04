/* Chooses a communicator's executor, and opens it. */
#pragma once

#include "exec/executor.h"

/* How much of the segment the executors need, behind the peer table. */
size_t executor_segment_bytes(int rank_count, bool is_on_device, bool may_span_hosts);

/* Before the ranks meet, since they then tell each other where their executors' memory lies. */
rondo_status executor_begin_open(struct executor *executor, bool is_on_device);

/* All ranks call it together. Close the executor even if this fails. */
rondo_status executor_open(struct executor *executor, const struct executor_setup *setup);
