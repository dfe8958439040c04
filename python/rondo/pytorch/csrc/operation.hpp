// One call of torch.distributed, as calls of the library with copies before and after them.
#pragma once

#include "communicator.hpp"
#include "span.hpp"

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace rondo::pytorch {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Step = std::function<void()>;

// Says whether the memory between the first and last elements of two tensors has a byte in common.
bool overlap(const Tensor &first, const Tensor &second);

// Making one touches no values. They are read and written only when it runs, after earlier work.
struct Operation {
    Operation(const char *name, c10d::OpType type, at::TensorList inputs, at::TensorList results);

    const char *name;
    c10d::OpType type;
    c10::Device device = c10::kCPU;
    c10::SmallVector<Tensor, 2> inputs;
    Tensors results;
    Tensors scratch;

    std::vector<Step> steps_before;
    c10::SmallVector<Call, 1> calls;
    std::vector<Step> steps_after;
    // Adds the steps and calls that depend on what those above have brought.
    std::function<void(Operation &)> next_stage;

    uint64_t sequence_number = 0;
    std::optional<Seconds> timeout; // in place of the group's
    std::unique_ptr<Span> span;     // only under a profiler

    // ---- Making it ----

    Tensor new_scratch(const Tensor &like, at::IntArrayRef shape,
                       std::optional<at::ScalarType> dtype = {});
    void copy_before(const Tensor &to, const Tensor &from);
    void copy_after(const Tensor &to, const Tensor &from);
    Tensor copy_of(const Tensor &tensor, std::optional<at::ScalarType> dtype = {});

    // Memory that the library can use, with the tensor's values.
    Tensor source(const Tensor &tensor);

    // The same, and apart from `target` unless it begins `in_place_offset` elements into that.
    Tensor source_beside(const Tensor &tensor, const Tensor &target, int64_t in_place_offset);

    // Memory that the library can use, whose values will end up in the tensor.
    Tensor target(const Tensor &tensor, bool keeps_values = false);

    // These take tensors from the three functions above.
    Call &add(Kind kind, const Tensor &source, const Tensor &target, int64_t count, int peer = 0);
    void set_operator(Call &call, const c10d::ReduceOp &op, at::ScalarType dtype) const;

    Call &send(const Tensor &tensor, int peer);
    Call &recv(const Tensor &tensor, int peer);

    // ---- Running it ----

    bool has_steps() const {
        return !steps_before.empty() || !steps_after.empty() || next_stage;
    }

    // Runs the steps before the calls, and then `make_calls`. The first stage starts the span.
    void begin_stage(c10::function_ref<void()> make_calls);

    // Runs the steps after the calls, and says whether another stage follows.
    bool end_stage();

    // All stages at once, with blocking calls on the host and in stream order on a device.
    void run(Communicator &communicator, rondo_stream stream);
};

// Says whether the library can reduce elements of this type.
bool is_library_type(at::ScalarType dtype);

// The one call that reduces a CPU tensor in place, if it needs no copy and no factor.
std::optional<Call> plain_all_reduce(const Tensor &tensor, c10d::ReduceOp::RedOpType op);

// The caller's tensors may need gradients or be from inference mode, on whichever thread.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

} // namespace rondo::pytorch
