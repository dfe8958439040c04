#include "device.hpp"

#include <c10/core/StreamGuard.h>

#include <dlfcn.h>

namespace rondo::pytorch {

namespace {

constexpr Seconds STREAM_POLL_PERIOD{0.005};
constexpr uint64_t NO_CAPTURE = 0;

// Identifies the graph that the stream is being captured into. Only the driver can tell.
uint64_t capture_of(const c10::Stream &stream) {
    using CaptureInfo = int (*)(void *stream, int *state, uint64_t *id, void *graph, void *nodes,
                                size_t *node_count);
    static const auto capture_info = reinterpret_cast<CaptureInfo>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamGetCaptureInfo_v2"));
    int state = 0;
    uint64_t id = 0;
    const bool is_known =
        capture_info(stream.native_handle(), &state, &id, nullptr, nullptr, nullptr) == 0;
    return is_known && state != 0 ? id + 1 : NO_CAPTURE;
}

std::unique_lock<std::mutex> lock_without_gil(std::mutex &mutex) {
    const WithoutGil released;
    return std::unique_lock(mutex);
}

} // namespace

// The end of an operation on its stream. Unlike a work, it keeps no tensor alive.
struct Completion {
    explicit Completion(const c10::Stream &stream)
        : event(stream.device_type()), capture(capture_of(stream)) {
        event.record(stream);
    }

    c10::Event event;
    const uint64_t capture;
};

// As with NCCL, a wait makes the current stream wait, and not the host.
class DeviceWork : public Work {
  public:
    // It is made with the operation's stream current, which the future's users then wait for.
    DeviceWork(std::shared_ptr<Device> device, const Operation &operation,
               std::shared_ptr<Completion> completion)
        : Work(operation.type, operation.results, operation.sequence_number),
          device_(std::move(device)), name_(operation.name), completion_(std::move(completion)),
          future_(new_future_of_tensors({device_->device()})) {
        if (operation.type == c10d::OpType::RECV) {
            source_ = operation.calls[0].peer;
        }
        future_->markCompleted(results_);
    }

    bool isCompleted() override {
        return completion_->event.query() || exception();
    }

    std::exception_ptr exception() const override {
        try {
            device_->check_error();
        } catch (const Error &) {
            return std::current_exception();
        }
        return nullptr;
    }

    FuturePtr getFuture() override {
        return future_;
    }

    bool hasFutureResult() const override {
        return false;
    }

  private:
    void await(Milliseconds timeout) override {
        if (timeout > kNoTimeout &&
            !poll([&] { return isCompleted(); }, timeout, STREAM_POLL_PERIOD)) {
            fail(RONDO_ERROR_TIMEOUT, name_, " is still under way after ", timeout.count(), " ms");
        }
        device_->check_error();
        completion_->event.block(device_->current_stream());
    }

    const std::shared_ptr<Device> device_;
    const char *const name_;
    const std::shared_ptr<Completion> completion_;
    const FuturePtr future_;
};

Device::Device(c10::Device device, std::unique_ptr<Communicator> communicator)
    : device_(device), communicator_(std::move(communicator)), runtime_(device.type()),
      own_stream_(runtime_.getStreamFromGlobalPool(device, /*isHighPriority=*/true)) {
}

// The library orders its calls across streams, but not the copies around them. A graph cannot wait
// for what is outside it, nor the other way round.
void Device::follow_own_stream(const c10::Stream &current, const Operation &operation) {
    const auto &earlier = operation.has_steps() ? last_collective_ : last_with_steps_;
    if (earlier && earlier->capture == capture_of(current)) {
        earlier->event.block(current);
    }
}

void Device::enqueue(Operation &operation, const c10::Stream &stream) {
    try {
        operation.run(*communicator_, stream.native_handle());
    } catch (const Error &) {
        check_error();
        throw;
    }
}

WorkPtr Device::launch(Operation &&operation, bool is_async) {
    const auto lock = lock_without_gil(launching_);
    const c10::Stream current = current_stream();
    const bool has_steps = operation.has_steps();
    const bool is_collective =
        !c10d::isP2POp(operation.type) && operation.type != c10d::OpType::COALESCED;

    // A later stage makes the host wait anyway, and its result is allocated for its stream.
    if (!is_async || operation.next_stage) {
        const c10::DeviceGuard guard(device_);
        follow_own_stream(current, operation);
        enqueue(operation, current);
        if (is_async) {
            return c10::make_intrusive<DeviceWork>(shared_from_this(), operation,
                                                   std::make_shared<Completion>(current));
        }
        return c10::make_intrusive<Work>(operation.type, std::move(operation.results),
                                         operation.sequence_number);
    }

    c10::Event inputs_ready(device_.type());
    inputs_ready.record(current);
    inputs_ready.block(own_stream_);
    const c10::StreamGuard guard(own_stream_);
    // The allocator must not hand out this memory again until our stream is done with it.
    for (const at::TensorList tensors :
         {at::TensorList(operation.inputs), at::TensorList(operation.results),
          at::TensorList(operation.scratch)}) {
        for (const Tensor &tensor : tensors) {
            runtime_.recordDataPtrOnStream(tensor.storage().data_ptr(), own_stream_);
        }
    }
    enqueue(operation, own_stream_);
    const auto completion = std::make_shared<Completion>(own_stream_);
    if (is_collective) {
        last_collective_ = completion;
        last_with_steps_ = has_steps ? completion : last_with_steps_;
        last_uncaptured_ = completion->capture == NO_CAPTURE ? completion : last_uncaptured_;
    }
    return c10::make_intrusive<DeviceWork>(shared_from_this(), operation, completion);
}

void Device::drain() {
    auto lock = lock_without_gil(launching_);
    const std::shared_ptr<Completion> last = last_uncaptured_;
    lock.unlock();
    const c10::Stream current = current_stream();
    const auto is_idle = [&] {
        const bool has_ended = current.query() && (!last || last->event.query());
        check_error();
        return has_ended;
    };
    poll(is_idle, FOREVER, STREAM_POLL_PERIOD);
}

// The first error is kept, since the library forgets it at an abort.
void Device::check_error() {
    const std::lock_guard lock(failing_);
    if (failure_) {
        std::rethrow_exception(failure_);
    }
    try {
        communicator_->check_error();
    } catch (const Error &) {
        failure_ = std::current_exception();
        throw;
    }
}

} // namespace rondo::pytorch
