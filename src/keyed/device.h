/* A session's stream, and the thread that completes what has been launched on it. */
#ifndef RONDO_KEYED_DEVICE_H
#define RONDO_KEYED_DEVICE_H

#include "keyed/session.h"

/* On the submitting thread: notes how far `stream` must get before the operation may run. */
rondo_status device_mark_input(struct submission *submission, cu_context context, cu_stream stream);

/* Sets the session's device and fusion memory. Even on failure there may be a device to close. */
rondo_status device_open(struct session *session);

cu_stream device_stream(const struct device *device);

/* In the device's context, before and after a batch is enqueued. The second takes the batch over.
 */
rondo_status device_await_inputs(const struct device *device, const struct queue *batch);
rondo_status device_follow(struct device *device, struct queue *batch);

/* Waits until all that was launched has finished or failed. */
void device_finish(struct device *device);

/* After that, and after the data communicator has let the stream go. */
void device_close(struct device *device);

#endif
