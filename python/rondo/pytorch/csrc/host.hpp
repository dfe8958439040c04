// Runs a group's operations on CPU tensors.
#pragma once

#include "work.hpp"

#include <condition_variable>
#include <list>

namespace rondo::pytorch {

class HostWork;

// The library orders its calls, but knows nothing of the steps around them. So collectives pass
// through a queue here, in which one that has steps runs alone. No thread belongs to the queue:
// whoever launches, waits for or finishes an operation starts those that may start.
class Host : public std::enable_shared_from_this<Host> {
  public:
    explicit Host(std::unique_ptr<Communicator> communicator)
        : communicator_(std::move(communicator)) {
    }

    Communicator &communicator() {
        return *communicator_;
    }

    // Says whether a collective may be a blocking call of the library, which is the cheapest way.
    // Other threads' calls wait for such a call, so they must not exist unless the caller says so.
    bool may_block(bool ignores_other_threads);

    WorkPtr launch_collective(Operation &&operation, bool is_async);

    // A send or receive starts at once, and is ordered with no collective.
    WorkPtr launch_transfer(Operation &&operation);

    // Waits for the collectives so far, whether they succeed or not.
    void drain();

    bool has_work_under_way();

    // Both end the receives that have met no send.
    void close();
    void abort();

  private:
    friend class HostWork;
    using WorkRef = c10::intrusive_ptr<HostWork>;

    WorkRef take_next_to_start(WorkRef &obstacle);
    void advance();
    void start(HostWork &work);
    void watch(HostWork &work);
    void settle(HostWork &work, bool may_call_back = false);
    void settle_all();
    void finish(HostWork &work, std::exception_ptr error, bool may_call_back);
    void call_back(HostWork &work);
    void dequeue(HostWork &work);
    bool wait_for(HostWork &work, Seconds limit);
    FuturePtr future_of(HostWork &work, FuturePtr HostWork::*which, const c10::TypePtr &type);

    const std::unique_ptr<Communicator> communicator_;

    // It guards what follows, and the works' states. Nothing that may take the GIL happens under
    // it, such as dropping a tensor.
    std::mutex mutex_;
    std::condition_variable changed_;
    std::list<WorkRef> collectives_;
    std::list<WorkRef> transfers_;
    size_t transfers_to_sweep_at_ = 0;
    bool is_advancing_ = false;
};

// The backend's own transfers have tags that no program can give.
constexpr uint32_t DEVICE_ID_TAG = 1U << 31;
constexpr uint32_t FIRST_BARRIER_TAG = DEVICE_ID_TAG + 1;

// Launches a transfer of the backend's own.
WorkPtr transfer(Host &host, Kind kind, const Tensor &tensor, int peer, uint32_t tag);

// Rank 0 names the ranks that have not come in time, and the group stays usable. `number` counts
// the group's monitored barriers.
void monitored_barrier(Host &host, const Group &group, uint32_t number, Seconds timeout,
                       bool waits_for_all);

} // namespace rondo::pytorch
