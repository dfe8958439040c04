/* Capturing work in place of running it. Every function here needs the driver's lock. */
#pragma once

#include "sim/driver/streams.h"

/* Onto the stream, or into the graph that it captures. */
cu_result enqueue(cu_stream stream, const struct work *work, const void *payload);

/* For the calls that a capture forbids, in its own thread or in all. That capture then fails. */
cu_result check_allowed_during_capture(void);

/* Makes the capture fail, if the stream has one. */
cu_result check_not_captured(cu_stream stream);

/* For a stream that is captured, or an event that was recorded on one. */
cu_result capture_event_record(cu_event event, cu_stream stream, bool is_external);
cu_result capture_event_wait(cu_stream stream, cu_event event, bool is_external);
