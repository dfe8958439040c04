// Runs a group's operations on CUDA tensors. An error that comes after its call is thrown by a
// later one.
#pragma once

#include "work.hpp"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace rondo::pytorch {

struct Completion;

// A blocking call runs on the current stream, and an asynchronous one on a stream of its own.
class Device : public std::enable_shared_from_this<Device> {
  public:
    Device(c10::Device device, std::unique_ptr<Communicator> communicator);

    c10::Device device() const {
        return device_;
    }

    Communicator &communicator() {
        return *communicator_;
    }

    c10::Stream current_stream() const {
        return runtime_.getStream(device_);
    }

    WorkPtr launch(Operation &&operation, bool is_async);

    // Waits on the host for the current stream, and for the collectives so far.
    void drain();

    // Throws the first error of any operation.
    void check_error();

  private:
    void follow_own_stream(const c10::Stream &current, const Operation &operation);
    void enqueue(Operation &operation, const c10::Stream &stream);

    const c10::Device device_;
    const std::unique_ptr<Communicator> communicator_;
    const c10::impl::VirtualGuardImpl runtime_;
    const c10::Stream own_stream_;

    std::mutex launching_;                        // guards the next three
    std::shared_ptr<Completion> last_collective_; // on `own_stream_`
    std::shared_ptr<Completion> last_with_steps_; // the same, of those that copy
    std::shared_ptr<Completion> last_uncaptured_; // the same, of those outside graphs

    std::mutex failing_; // guards the next one
    std::exception_ptr failure_;
};

} // namespace rondo::pytorch
