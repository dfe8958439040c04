// PyTorch's handles for an operation that is complete, and for several operations.
#pragma once

#include "error.hpp"
#include "operation.hpp"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/version.h>

namespace rondo::pytorch {

using Future = c10::ivalue::Future;
using FuturePtr = c10::intrusive_ptr<Future>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Milliseconds = std::chrono::milliseconds;

inline FuturePtr new_future_of_tensors(std::vector<c10::Device> devices = {}) {
    return c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
}

// The value of Work::getFutureResult.
inline int64_t outcome_of(const std::exception_ptr &error) {
    auto outcome = error ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS;
    try {
        if (error) {
            std::rethrow_exception(error);
        }
    } catch (const Error &ours) {
        outcome = ours.status() == RONDO_ERROR_TIMEOUT ? c10d::WorkResult::TIMEOUT : outcome;
    } catch (const std::exception &) {
    }
    return static_cast<int64_t>(outcome);
}

// It is complete from the start, unless a subclass says otherwise.
class Work : public c10d::Work {
  public:
    Work(c10d::OpType type, Tensors results, uint64_t sequence_number = 0)
        : c10d::Work(-1, type), results_(std::move(results)), sequence_number_(sequence_number) {
    }

    bool isCompleted() override {
        return true;
    }

    bool isSuccess() const override {
        return !exception();
    }

    std::exception_ptr exception() const override {
        return nullptr;
    }

    bool wait(Milliseconds timeout = kNoTimeout) final {
        await(timeout);
        if (c10d::allow_inflight_collective_as_graph_input()) {
            c10d::unregister_work(WorkPtr::reclaim_copy(this));
        }
        return true;
    }

    void synchronize() override {
        wait();
    }

    void blockCurrentStream() override {
        wait();
    }

    Tensors result() override {
        return results_;
    }

    int sourceRank() const override {
        if (source_ == RONDO_ANY_RANK) {
            fail(RONDO_ERROR_USAGE, "only a receive that is complete has a source rank");
        }
        return source_;
    }

    uint64_t getSequencenumber() const override {
        return sequence_number_;
    }

    // For a device's tensors, the future's users wait for what is now on the current stream.
    FuturePtr getFuture() override {
        await(kNoTimeout);
        const auto on_device = std::find_if(results_.begin(), results_.end(),
                                            [](const Tensor &each) { return !each.is_cpu(); });
        FuturePtr future = on_device == results_.end()
                               ? new_future_of_tensors()
                               : new_future_of_tensors({on_device->device()});
        future->markCompleted(results_);
        return future;
    }

    FuturePtr getFutureResult() override {
        if (!hasFutureResult()) {
            fail(RONDO_ERROR_USAGE, "only one operation on CPU tensors has a future result");
        }
        FuturePtr future = c10::make_intrusive<Future>(c10::IntType::get());
        future->markCompleted(outcome_of(exception()));
        return future;
    }

    // From PyTorch 2.15 on, this overrides a function that the Flight Recorder asks.
    virtual bool hasFutureResult() const {
        return results_.empty() || results_[0].is_cpu();
    }

  protected:
    // Throws the operation's error.
    virtual void await(Milliseconds /*timeout*/) {
    }

    const Tensors results_;
    const uint64_t sequence_number_;
    int source_ = RONDO_ANY_RANK;
};

class JoinedWork : public Work {
  public:
    explicit JoinedWork(std::vector<WorkPtr> parts)
        : Work(c10d::OpType::COALESCED, results_of(parts)), parts_(std::move(parts)) {
    }

    const std::vector<WorkPtr> &parts() const {
        return parts_;
    }

    bool isCompleted() override {
        return std::all_of(parts_.begin(), parts_.end(),
                           [](const WorkPtr &part) { return part->isCompleted(); });
    }

    std::exception_ptr exception() const override {
        for (const WorkPtr &part : parts_) {
            if (std::exception_ptr error = part->exception()) {
                return error;
            }
        }
        return nullptr;
    }

    FuturePtr getFuture() override {
        const auto is_on_cpu = [](const Tensor &each) { return each.is_cpu(); };
        if (!std::all_of(results_.begin(), results_.end(), is_on_cpu)) {
            return Work::getFuture();
        }
        c10::List<FuturePtr> futures(c10::FutureType::create(c10::ListType::ofTensors()));
        for (const WorkPtr &part : parts_) {
            futures.push_back(part->getFuture());
        }
        const auto give_results = [results = results_](Future &all) {
            all.value(); // which throws the first error
            return c10::IValue(results);
        };
        return c10::collectAll(futures)->then(give_results, c10::ListType::ofTensors());
    }

    bool hasFutureResult() const override {
        return false;
    }

  private:
    static Tensors results_of(const std::vector<WorkPtr> &parts) {
        Tensors results;
        for (const WorkPtr &part : parts) {
            const Tensors more = part->result();
            results.insert(results.end(), more.begin(), more.end());
        }
        return results;
    }

    void await(Milliseconds timeout) override {
        for (const WorkPtr &part : parts_) {
            part->wait(timeout);
        }
    }

    const std::vector<WorkPtr> parts_;
};

} // namespace rondo::pytorch
