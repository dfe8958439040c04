// One of the library's communicators, for any number of threads.
#pragma once

#include "waiting.hpp"

#include <rondo.h>

#include <c10/util/ArrayRef.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace rondo::pytorch {

// A process group, as one of its ranks sees it.
struct Group {
    std::string name;
    int rank;
    std::vector<int> members; // each rank's number in the job
    bool is_whole_job;

    int size() const {
        return static_cast<int>(members.size());
    }
};

enum class Kind {
    ALL_REDUCE,
    REDUCE_SCATTER,
    REDUCE,
    ALL_GATHER,
    BROADCAST,
    GATHER,
    SCATTER,
    BARRIER,
    SEND,
    RECV
};

// The arguments of one call of the library.
struct Call {
    Kind kind;
    const void *input = nullptr;
    void *output = nullptr;
    size_t count = 0;
    rondo_type type = RONDO_UINT8;
    int peer = 0; // or the root
    rondo_op op = RONDO_SUM;
    std::optional<std::array<char, sizeof(double)>> factor = {}; // of a premultiplied sum
    std::optional<uint32_t> tag = {};
};

using Request = std::shared_ptr<rondo_request>;

class Communicator {
  public:
    // These two only begin to make it. Call `await_set_up` next.
    Communicator(const rondo_unique_id &id, const Group &group, int device);
    Communicator(Communicator &parent, const std::vector<int> &excluded, bool revokes,
                 const Group &group);

    Communicator(const Communicator &) = delete;
    ~Communicator();

    // `check_wanted` ends the wait by throwing.
    void await_set_up(Seconds timeout, const std::function<void()> &check_wanted);

    // Host calls are then complete, and device calls are on the stream.
    void run(c10::ArrayRef<Call> calls, rondo_stream stream);

    // A receive writes its sender to `source`.
    Request start(c10::ArrayRef<Call> calls, int *source);

    // Begins a range of the trace, or ends it if `name` is null.
    void mark_stream(rondo_stream stream, const char *name);

    // Throws the communicator's error, if it has one.
    void check_error() const;

    Seconds timeout() const {
        return timeout_;
    }
    void set_timeout(Seconds timeout);

    // Waits for its work, and frees it.
    void close();
    void abort();

  private:
    std::unique_lock<std::mutex> take_turn();
    rondo_status make(const Call &call, rondo_stream stream, int *source);
    rondo_status make(const Call &call, rondo_op op, rondo_stream stream, int *source);

    rondo_comm *handle_ = nullptr; // the library refuses it safely after its end
    std::mutex turn_;              // one thread at a time may make calls
    std::atomic<Seconds> timeout_{Seconds::zero()};
    std::atomic<bool> is_revoked_ = false;
    std::atomic<bool> has_closed_cleanly_ = false;
};

} // namespace rondo::pytorch
