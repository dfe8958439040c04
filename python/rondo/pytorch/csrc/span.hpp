// An operation's span for torch.profiler, named as Gloo's and NCCL's are.
#pragma once

#include "communicator.hpp"

#include <ATen/ATen.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

namespace rondo::pytorch {

// It is made on the caller's thread. It may start on another, and ends with its life.
class Span {
  public:
    struct Details {
        std::string operation;
        Group group;
        int64_t sequence_number;
        bool is_transfer;
        std::vector<at::Tensor> inputs;
        int64_t output_count;
        bool is_on_host;
        int peer; // of a send or a receive, in the group; or negative
    };

    explicit Span(Details details) : details_(std::move(details)) {
    }

    ~Span() {
        if (record_) {
            const at::ThreadLocalStateGuard guard(callers_state_);
            record_.reset();
        }
    }

    bool has_started() const {
        return record_.has_value();
    }

    void start(c10::function_ref<void()> launch) {
        {
            const at::ThreadLocalStateGuard guard(callers_state_);
            record_.emplace(at::RecordScope::USER_SCOPE);
            if (details_.is_on_host) {
                record_->_setAsync();
            }
            const std::vector<c10::IValue> inputs(details_.inputs.begin(), details_.inputs.end());
            const auto arguments = keyword_arguments();
            record_->before("rondo:" + details_.operation, &inputs, &arguments);
            if (details_.is_on_host) {
                describe([] {});
            }
        }
        details_.is_on_host ? launch() : describe(launch);
    }

  private:
    int64_t input_count() const {
        int64_t count = 0;
        for (const at::Tensor &input : details_.inputs) {
            count += input.numel();
        }
        return count;
    }

    at::ScalarType dtype() const {
        return details_.inputs.empty() ? at::kByte : details_.inputs[0].scalar_type();
    }

    // The profiler keeps these under record_shapes. The names are those that it gives NCCL's.
    std::unordered_map<std::string, c10::IValue> keyword_arguments() const {
        const Group &group = details_.group;
        std::unordered_map<std::string, c10::IValue> arguments{
            {"Collective name", details_.operation},
            {"Process Group Name", group.name},
            {"Process Group Ranks", "[" + c10::Join(", ", group.members) + "]"},
            {"Group size", group.size()},
            {"In msg nelems", input_count()},
            {"Out msg nelems", details_.output_count},
            {"dtype", c10::toString(dtype())},
            {"Seq", details_.sequence_number}};
        if (details_.peer >= 0 && details_.peer < group.size()) {
            arguments[details_.operation == "send" ? "Dst Rank" : "Src Rank"] =
                group.members[details_.peer];
        }
        return arguments;
    }

    // The profiler always keeps this record, and copies it to the kernels that are launched in it.
    void describe(c10::function_ref<void()> launch) const {
        const Group &group = details_.group;
        const std::vector<int> &members = group.members;
        int stride = group.size() > 1 ? members[1] - members[0] : 0;
        for (int rank = 1; rank < group.size(); rank++) {
            stride = stride > 0 && members[rank] - members[rank - 1] == stride ? stride : -1;
        }
        const std::vector<int64_t> no_splits;
        // For a send or a receive, the profiler takes the rank to be the peer's.
        const int rank = details_.is_transfer ? details_.peer : group.rank;
        RECORD_PARAM_COMMS(std::make_tuple(details_.sequence_number, details_.is_transfer),
                           std::make_tuple(group.name, std::string()), rank,
                           std::string(details_.operation), input_count(), details_.output_count,
                           dtype(), no_splits, no_splits, members[0], stride, group.size());
        launch();
    }

    const Details details_;
    const at::ThreadLocalState callers_state_;
    std::optional<at::RecordFunction> record_;
};

} // namespace rondo::pytorch
