#include "host.hpp"

#include "completer.hpp"

#include <torch/csrc/autograd/graph_task.h>

namespace rondo::pytorch {

namespace {

// Outside a backward pass, a future's callbacks hold up later collectives for no longer than this.
constexpr Seconds CALLBACK_TIME{0.1};

// The work whose future's callbacks this thread is running.
thread_local const HostWork *calling_back = nullptr;

// If so, nothing else in this process can make a call while this thread waits.
bool is_alone() {
    return completer::is_idle() && is_only_python_thread();
}

// Says whether it must neither overtake other collectives nor be overtaken. The library runs sends
// and receives beside its collectives, and a span must not include time in the library's queue.
bool runs_alone(const Operation &operation) {
    const auto is_unordered = [](const Call &call) {
        return call.kind == Kind::SEND || call.kind == Kind::BARRIER;
    };
    return operation.has_steps() || operation.span ||
           std::any_of(operation.calls.begin(), operation.calls.end(), is_unordered);
}

} // namespace

// A work is BUSY while one thread runs its steps, and only that thread may use `operation_`.
enum class State {
    QUEUED,
    BUSY,
    STARTED,
    FINISHED
};

class HostWork : public Work {
  public:
    HostWork(std::shared_ptr<Host> host, Operation &&operation)
        : Work(operation.type, operation.results, operation.sequence_number),
          host_(std::move(host)), name_(operation.name), runs_alone_(runs_alone(operation)),
          operation_(std::move(operation)) {
    }

    bool isCompleted() override {
        return host_->wait_for(*this, Seconds::zero());
    }

    std::exception_ptr exception() const override {
        const std::lock_guard lock(host_->mutex_);
        return error_;
    }

    FuturePtr getFuture() override {
        return host_->future_of(*this, &HostWork::future_, c10::ListType::ofTensors());
    }

    FuturePtr getFutureResult() override {
        return host_->future_of(*this, &HostWork::outcome_, c10::IntType::get());
    }

    // Ends a receive that has met no send.
    void abort() override {
        if (const Request request = request_under_way()) {
            rondo_request_cancel(request.get());
        }
    }

  private:
    friend class Host;

    Request request_under_way() const {
        const std::lock_guard lock(host_->mutex_);
        return state_ == State::STARTED ? request_ : nullptr;
    }

    void await(Milliseconds timeout) override {
        // As with Gloo, the clock of a send or receive starts here.
        if (const Request request = c10d::isP2POp(opType_) ? request_under_way() : nullptr) {
            const Seconds limit =
                timeout > kNoTimeout ? kNoTimeout : host_->communicator().timeout();
            rondo_request_set_timeout(request.get(), limit.count());
        }
        if (!host_->wait_for(*this, limit_of(timeout))) {
            fail(RONDO_ERROR_TIMEOUT, name_, " is still under way after ", timeout.count(), " ms");
        }
        if (error_) {
            std::rethrow_exception(error_);
        }
    }

    void complete(const FuturePtr &future, bool is_outcome) const {
        if (is_outcome) {
            future->markCompleted(outcome_of(error_));
        } else if (error_) {
            future->setError(error_);
        } else {
            future->markCompleted(results_);
        }
    }

    const std::shared_ptr<Host> host_;
    const char *const name_;
    const bool runs_alone_;
    std::optional<Operation> operation_;

    // The host's mutex guards these until the work has finished.
    State state_ = State::QUEUED;
    Request request_;
    std::exception_ptr error_;
    FuturePtr future_;
    FuturePtr outcome_;
    bool needs_watching_ = false; // the completer must finish it, as nobody may wait
    bool is_watched_ = false;     // the request has a callback

    // And these always.
    std::list<Host::WorkRef> *queue_ = nullptr;
    std::list<Host::WorkRef>::iterator place_;
    bool holds_queue_ = false; // until its future's callbacks have returned
    bool is_in_backward_ = false;
};

// ---- Launching ----

bool Host::may_block(bool ignores_other_threads) {
    const std::lock_guard lock(mutex_);
    return collectives_.empty() && (ignores_other_threads ? completer::is_idle() : is_alone());
}

WorkPtr Host::launch_collective(Operation &&operation, bool is_async) {
    if (!is_async && !operation.timeout && may_block(false)) {
        operation.run(*communicator_, nullptr);
        return c10::make_intrusive<Work>(operation.type, std::move(operation.results),
                                         operation.sequence_number);
    }
    const bool needs_watching = is_async && (operation.has_steps() || operation.span);
    const auto work = c10::make_intrusive<HostWork>(shared_from_this(), std::move(operation));
    work->needs_watching_ = needs_watching;
    std::unique_lock lock(mutex_);
    // A callback's collectives go before those that its future holds up.
    const bool goes_before =
        calling_back && calling_back->host_.get() == this && calling_back->queue_ == &collectives_;
    work->queue_ = &collectives_;
    work->place_ =
        collectives_.insert(goes_before ? calling_back->place_ : collectives_.end(), work);
    lock.unlock();
    advance();

    // The program may have dropped the handles of earlier ones.
    lock.lock();
    while (!collectives_.empty() && collectives_.front() != work) {
        WorkRef oldest = collectives_.front();
        lock.unlock();
        settle(*oldest);
        const HostWork *settled = std::exchange(oldest, nullptr).get();
        lock.lock();
        if (!collectives_.empty() && collectives_.front().get() == settled) {
            break;
        }
    }
    const bool was_refused = work->error_ && !work->request_;
    lock.unlock();
    if (!is_async || was_refused) {
        work->await(kNoTimeout);
    }
    return work;
}

WorkPtr Host::launch_transfer(Operation &&operation) {
    const bool needs_watching = !operation.steps_after.empty() || operation.span;
    const auto work = c10::make_intrusive<HostWork>(shared_from_this(), std::move(operation));
    work->needs_watching_ = needs_watching;
    work->state_ = State::BUSY;

    std::unique_lock lock(mutex_);
    work->queue_ = &transfers_;
    work->place_ = transfers_.insert(transfers_.end(), work);
    const bool sweeps = transfers_.size() > transfers_to_sweep_at_ + 1;
    lock.unlock();

    start(*work);
    if (!work->request_) {
        work->await(kNoTimeout);
    }
    // The program may have dropped the handles of earlier ones.
    if (sweeps) {
        settle_all();
        lock.lock();
        transfers_to_sweep_at_ = 2 * transfers_.size();
    }
    return work;
}

WorkPtr transfer(Host &host, Kind kind, const Tensor &tensor, int peer, uint32_t tag) {
    const bool is_send = kind == Kind::SEND;
    Operation operation(is_send ? "send" : "recv",
                        is_send ? c10d::OpType::SEND : c10d::OpType::RECV, tensor, tensor);
    (is_send ? operation.send(tensor, peer) : operation.recv(tensor, peer)).tag = tag;
    return host.launch_transfer(std::move(operation));
}

// If the next one must wait, `obstacle` is the first that it waits for.
Host::WorkRef Host::take_next_to_start(WorkRef &obstacle) {
    bool is_held_up = false;
    for (const WorkRef &work : collectives_) {
        if (work->state_ == State::QUEUED) {
            if (work != collectives_.front() && (is_held_up || work->runs_alone_)) {
                obstacle = collectives_.front();
                return nullptr;
            }
            work->state_ = State::BUSY;
            return work;
        }
        is_held_up |= work->runs_alone_ || work->holds_queue_;
    }
    return nullptr;
}

// One thread at a time does this, so that the library gets the calls in order. It looks again
// after each start, and so sees what other threads have changed meanwhile.
void Host::advance() {
    WorkRef obstacle;
    std::unique_lock lock(mutex_);
    if (std::exchange(is_advancing_, true)) {
        return;
    }
    while (WorkRef work = take_next_to_start(obstacle)) {
        lock.unlock();
        start(*work);
        work.reset();
        lock.lock();
    }
    is_advancing_ = false;
    lock.unlock();
    if (obstacle) {
        watch(*obstacle);
    }
}

// Starts the next stage of a work that is BUSY.
void Host::start(HostWork &work) {
    Operation &operation = *work.operation_;
    Request request;
    try {
        operation.begin_stage(
            [&] { request = communicator_->start(operation.calls, &work.source_); });
    } catch (const std::exception &) {
        finish(work, std::current_exception(), false);
        return;
    }
    if (operation.timeout) {
        rondo_request_set_timeout(request.get(), operation.timeout->count());
    }
    std::unique_lock lock(mutex_);
    work.request_.swap(request);
    work.state_ = State::STARTED;
    work.is_watched_ = false;
    const bool needs_watching = work.needs_watching_;
    lock.unlock();
    changed_.notify_all();
    if (needs_watching) {
        watch(work);
    }
}

// ---- Finishing ----

// Has the completer finish the work.
void Host::watch(HostWork &work) {
    std::unique_lock lock(mutex_);
    work.needs_watching_ = true;
    if (work.state_ != State::STARTED || std::exchange(work.is_watched_, true)) {
        return;
    }
    const Request request = work.request_;
    lock.unlock();
    const auto hand_over = [](rondo_status, void *context) {
        completer::post([work = WorkRef::reclaim(static_cast<HostWork *>(context))] {
            work->host_->settle(*work, true);
        });
    };
    completer::expect();
    rondo_request_set_callback(request.get(), hand_over, WorkRef::reclaim_copy(&work).release());
}

// Takes the work further if its request is complete. Any number of threads may try.
void Host::settle(HostWork &work, bool may_call_back) {
    const Request request = work.request_under_way();
    const rondo_status status = request ? rondo_request_test(request.get()) : RONDO_IN_PROGRESS;
    if (status == RONDO_IN_PROGRESS) {
        return;
    }
    {
        const std::lock_guard lock(mutex_);
        if (work.state_ != State::STARTED || work.request_ != request) {
            return;
        }
        work.state_ = State::BUSY;
    }
    std::exception_ptr error;
    bool has_next_stage = false;
    try {
        check(status);
        has_next_stage = work.operation_->end_stage();
    } catch (const std::exception &) {
        error = std::current_exception();
    }
    has_next_stage ? start(work) : finish(work, error, may_call_back);
}

void Host::settle_all() {
    std::unique_lock lock(mutex_);
    std::vector<WorkRef> works(collectives_.begin(), collectives_.end());
    works.insert(works.end(), transfers_.begin(), transfers_.end());
    lock.unlock();
    for (const WorkRef &work : works) {
        settle(*work);
    }
}

// A callback may wait for anything, so only a completer with nothing else to do runs one.
void Host::finish(HostWork &work, std::exception_ptr error, bool may_call_back) {
    work.operation_.reset();
    std::unique_lock lock(mutex_);
    work.error_ = std::move(error);
    work.state_ = State::FINISHED;
    const bool has_future = work.future_ || work.outcome_;
    const bool holds_queue = work.holds_queue_;
    if (!holds_queue) {
        std::exchange(work.queue_, nullptr)->erase(work.place_); // the caller has a reference
    }
    lock.unlock();
    changed_.notify_all();
    advance();
    if (!has_future) {
        return;
    }
    if (may_call_back || completer::has_stopped()) {
        call_back(work);
    } else {
        completer::expect();
        completer::post([kept = WorkRef::reclaim_copy(&work)] { kept->host_->call_back(*kept); });
    }
}

void Host::call_back(HostWork &work) {
    if (work.holds_queue_ && !work.is_in_backward_) {
        completer::post_after(CALLBACK_TIME, [weak = c10::weak_intrusive_ptr<HostWork>(
                                                  WorkRef::reclaim_copy(&work))] {
            if (const WorkRef late = weak.lock()) {
                late->host_->dequeue(*late);
            }
        });
    }
    if (work.outcome_) {
        work.complete(work.outcome_, true);
    }
    if (work.future_) {
        const HostWork *outer = std::exchange(calling_back, &work);
        work.complete(work.future_, false);
        calling_back = outer;
    }
    dequeue(work);
}

void Host::dequeue(HostWork &work) {
    std::unique_lock lock(mutex_);
    if (work.queue_) {
        std::exchange(work.queue_, nullptr)->erase(work.place_); // the caller has a reference
        lock.unlock();
        advance();
    }
}

// Python's callbacks, such as those of DDP's hooks, may make collectives while the caller makes its
// next one. The ranks have them in one order only if the callbacks' come first, as they do where a
// future is complete when the caller gets it. So the latest work's future holds up the queue.
FuturePtr Host::future_of(HostWork &work, FuturePtr HostWork::*which, const c10::TypePtr &type) {
    const bool is_outcome = which == &HostWork::outcome_;
    FuturePtr future = c10::make_intrusive<Future>(type);
    std::unique_lock lock(mutex_);
    if (work.*which) {
        return work.*which;
    }
    if (work.state_ == State::FINISHED) {
        lock.unlock();
        work.complete(future, is_outcome);
        return future;
    }
    work.*which = future;
    if (!is_outcome && work.queue_ == &collectives_ && has_gil()) {
        const auto next = std::next(work.place_);
        work.holds_queue_ = next == collectives_.end() || next->get() == calling_back;
        work.is_in_backward_ = torch::autograd::get_current_graph_task_id() >= 0;
    }
    lock.unlock();
    watch(work);
    return future;
}

// ---- Waiting ----

// Says whether the work finished in time. Meanwhile this thread moves the data, and finishes the
// collectives that the work is queued behind.
bool Host::wait_for(HostWork &work, Seconds limit) {
    const WithoutGil released;
    Wait wait(limit);
    for (bool is_time_left = true;; is_time_left = wait.goes_on()) {
        std::unique_lock lock(mutex_);
        if (work.state_ == State::FINISHED) {
            break;
        }
        if (!is_time_left) {
            return false;
        }
        HostWork &awaited = work.state_ == State::QUEUED ? *collectives_.front() : work;
        if (awaited.state_ != State::STARTED) {
            changed_.wait_for(lock, wait.slice());
            continue;
        }
        const WorkRef kept = WorkRef::reclaim_copy(&awaited);
        const Request request = awaited.request_;
        lock.unlock();
        // The flag lets the library report a deadlock.
        const int flags = limit == FOREVER && is_alone() ? RONDO_WAIT_AGAIN : 0;
        rondo_request_wait(request.get(), wait.slice().count(), flags);
        settle(awaited);
    }
    // This waits for no callback: a future is complete before they run.
    if (work.future_) {
        work.future_->wait();
    }
    return true;
}

void Host::drain() {
    std::unique_lock lock(mutex_);
    const std::vector<WorkRef> works(collectives_.begin(), collectives_.end());
    lock.unlock();
    for (const WorkRef &work : works) {
        wait_for(*work, FOREVER);
    }
}

bool Host::has_work_under_way() {
    settle_all();
    const std::lock_guard lock(mutex_);
    return !transfers_.empty() ||
           std::any_of(collectives_.begin(), collectives_.end(),
                       [](const WorkRef &work) { return work->state_ != State::FINISHED; });
}

void Host::close() {
    drain();
    communicator_->close();
    settle_all();
}

void Host::abort() {
    communicator_->abort();
    settle_all();
}

} // namespace rondo::pytorch
