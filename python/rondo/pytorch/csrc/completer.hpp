// The threads that finish operations while the caller goes on, and so run their futures' callbacks.
#pragma once

#include "waiting.hpp"

namespace rondo::pytorch::completer {

using Task = std::function<void()>;

// Announces one call of `post`.
void expect();

// The task may wait for anything, since it holds up no other. It must not throw.
void post(Task task);

// For a brief task, which does not count as expected.
void post_after(Seconds delay, Task task);

// Says that no task is expected, queued or running.
bool is_idle();

// Waits for the running tasks, and starts no more: one that took the GIL while Python exits would
// abort the process.
void stop();

bool has_stopped();

} // namespace rondo::pytorch::completer
