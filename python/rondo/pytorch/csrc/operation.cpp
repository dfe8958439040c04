#include "operation.hpp"

#include "error.hpp"

#include <cstring>

namespace rondo::pytorch {

namespace {

std::optional<rondo_type> library_type(at::ScalarType dtype) {
    switch (dtype) {
    case at::kFloat:
        return RONDO_FLOAT32;
    case at::kBFloat16:
        return RONDO_BFLOAT16;
    case at::kHalf:
        return RONDO_FLOAT16;
    case at::kDouble:
        return RONDO_FLOAT64;
    case at::kFloat8_e4m3fn:
        return RONDO_FLOAT8_E4M3;
    case at::kFloat8_e5m2:
        return RONDO_FLOAT8_E5M2;
    case at::kComplexFloat:
        return RONDO_COMPLEX64;
    case at::kComplexDouble:
        return RONDO_COMPLEX128;
    case at::kBool:
        return RONDO_BOOL;
    case at::kChar:
        return RONDO_INT8;
    case at::kByte:
        return RONDO_UINT8;
    case at::kShort:
        return RONDO_INT16;
    case at::kUInt16:
        return RONDO_UINT16;
    case at::kInt:
        return RONDO_INT32;
    case at::kUInt32:
        return RONDO_UINT32;
    case at::kLong:
        return RONDO_INT64;
    case at::kUInt64:
        return RONDO_UINT64;
    default:
        return std::nullopt;
    }
}

rondo_op library_operator(c10d::ReduceOp::RedOpType op) {
    switch (op) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM:
        return RONDO_SUM;
    case c10d::ReduceOp::AVG:
        return RONDO_AVG;
    case c10d::ReduceOp::PRODUCT:
        return RONDO_PROD;
    case c10d::ReduceOp::MIN:
        return RONDO_MIN;
    case c10d::ReduceOp::MAX:
        return RONDO_MAX;
    case c10d::ReduceOp::BAND:
        return RONDO_AND;
    case c10d::ReduceOp::BOR:
        return RONDO_OR;
    case c10d::ReduceOp::BXOR:
        return RONDO_XOR;
    default:
        fail(RONDO_ERROR_ARGUMENT, "there is no operator ", static_cast<int>(op));
    }
}

uintptr_t address_of(const Tensor &tensor) {
    return reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
}

uintptr_t end_of(const Tensor &tensor) {
    int64_t last = 0;
    for (int64_t dimension = 0; dimension < tensor.dim(); dimension++) {
        last += (tensor.size(dimension) - 1) * tensor.stride(dimension);
    }
    return address_of(tensor) + (last + 1) * tensor.element_size();
}

bool is_dense(const Tensor &tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
}

// Says whether the tensor's memory is its elements, aligned and in order.
bool is_plain(const Tensor &tensor) {
    const uintptr_t misalignment = address_of(tensor) & (tensor.element_size() - 1);
    return tensor.is_contiguous() && !tensor.is_neg() && !tensor.is_conj() && misalignment == 0;
}

void run_steps(std::vector<Step> &steps) {
    if (!steps.empty()) {
        const BelowAutograd guard;
        for (const Step &step : std::exchange(steps, {})) {
            step();
        }
    }
}

} // namespace

bool overlap(const Tensor &first, const Tensor &second) {
    return first.numel() > 0 && second.numel() > 0 && address_of(first) < end_of(second) &&
           address_of(second) < end_of(first);
}

bool is_library_type(at::ScalarType dtype) {
    return library_type(dtype).has_value();
}

std::optional<Call> plain_all_reduce(const Tensor &tensor, c10d::ReduceOp::RedOpType op) {
    const std::optional<rondo_type> type = library_type(tensor.scalar_type());
    if (!type || !tensor.is_cpu() || !is_dense(tensor) || !is_plain(tensor) ||
        op == c10d::ReduceOp::PREMUL_SUM) {
        return std::nullopt;
    }
    void *data = tensor.mutable_data_ptr();
    const auto count = static_cast<size_t>(tensor.numel());
    return Call{Kind::ALL_REDUCE, data, data, count, *type, 0, library_operator(op)};
}

Operation::Operation(const char *name, c10d::OpType type, at::TensorList inputs,
                     at::TensorList results)
    : name(name), type(type), inputs(inputs.begin(), inputs.end()), results(results.vec()) {
    if (!inputs.empty() || !results.empty()) {
        device = (inputs.empty() ? results : inputs)[0].device();
    }
    const bool takes_sparse = type == c10d::OpType::_ALLREDUCE_SPARSE;
    for (const at::TensorList tensors : {inputs, results}) {
        for (const Tensor &tensor : tensors) {
            if (tensor.device() != device) {
                fail(RONDO_ERROR_ARGUMENT, name, ": tensors are on ", device, " and ",
                     tensor.device());
            }
            if (takes_sparse ? tensor.layout() != at::kSparse : !is_dense(tensor)) {
                fail(RONDO_ERROR_USAGE, name, ": Rondo takes no nested or quantized tensors, and ",
                     "sparse ones only in all_reduce, in the COO layout");
            }
        }
    }
}

Tensor Operation::new_scratch(const Tensor &like, at::IntArrayRef shape,
                              std::optional<at::ScalarType> dtype) {
    const auto options = at::device(device).dtype(dtype.value_or(like.scalar_type()));
    return scratch.emplace_back(at::empty(shape, options));
}

void Operation::copy_before(const Tensor &to, const Tensor &from) {
    steps_before.emplace_back([to, from] { to.view(from.sizes()).copy_(from); });
}

void Operation::copy_after(const Tensor &to, const Tensor &from) {
    steps_after.emplace_back([to, from] { to.copy_(from.view(to.sizes())); });
}

Tensor Operation::copy_of(const Tensor &tensor, std::optional<at::ScalarType> dtype) {
    Tensor copy = new_scratch(tensor, tensor.sizes(), dtype);
    copy_before(copy, tensor);
    return copy;
}

Tensor Operation::source(const Tensor &tensor) {
    return is_plain(tensor) ? tensor : copy_of(tensor);
}

Tensor Operation::source_beside(const Tensor &tensor, const Tensor &target,
                                int64_t in_place_offset) {
    const uintptr_t in_place = address_of(target) + in_place_offset * target.element_size();
    const bool is_in_the_way = address_of(tensor) != in_place && overlap(tensor, target);
    return is_in_the_way ? copy_of(tensor) : source(tensor);
}

Tensor Operation::target(const Tensor &tensor, bool keeps_values) {
    if (is_plain(tensor)) {
        return tensor;
    }
    Tensor staged = keeps_values ? copy_of(tensor) : new_scratch(tensor, tensor.sizes());
    copy_after(tensor, staged);
    return staged;
}

// A type that the library lacks is moved as bytes.
Call &Operation::add(Kind kind, const Tensor &source, const Tensor &target, int64_t count,
                     int peer) {
    const std::optional<rondo_type> known = library_type(source.scalar_type());
    const auto elements = static_cast<size_t>(known ? count : count * source.element_size());
    void *output = target.mutable_data_ptr(); // first, since it moves copy-on-write memory
    calls.push_back(
        {kind, source.const_data_ptr(), output, elements, known.value_or(RONDO_UINT8), peer});
    return calls.back();
}

void Operation::set_operator(Call &call, const c10d::ReduceOp &op, at::ScalarType dtype) const {
    call.op = library_operator(op.op_);
    if (op.op_ != c10d::ReduceOp::PREMUL_SUM) {
        return;
    }
    const auto *given = static_cast<const c10d::NCCLPreMulSumSupplement *>(op.supplement_.get());
    if (!given || !at::isFloatingType(dtype)) {
        fail(RONDO_ERROR_ARGUMENT, name, ": PREMUL_SUM takes a factor and floating-point tensors");
    }
    const double factor =
        given->tensor_factor.defined() ? given->tensor_factor.item<double>() : given->double_factor;
    const Tensor scalar = at::scalar_tensor(factor, at::kDouble).to(dtype);
    std::memcpy(call.factor.emplace().data(), scalar.const_data_ptr(), scalar.element_size());
}

Call &Operation::send(const Tensor &tensor, int peer) {
    const Tensor from = source(tensor);
    return add(Kind::SEND, from, from, from.numel(), peer);
}

Call &Operation::recv(const Tensor &tensor, int peer) {
    const Tensor into = target(tensor);
    return add(Kind::RECV, into, into, into.numel(), peer);
}

void Operation::begin_stage(c10::function_ref<void()> make_calls) {
    const auto begin = [&] {
        run_steps(steps_before);
        make_calls();
    };
    if (span && !span->has_started()) {
        span->start(begin);
    } else {
        begin();
    }
}

bool Operation::end_stage() {
    run_steps(steps_after);
    if (!next_stage) {
        return false;
    }
    const BelowAutograd guard;
    calls.clear();
    std::exchange(next_stage, nullptr)(*this);
    return true;
}

void Operation::run(Communicator &communicator, rondo_stream stream) {
    do {
        begin_stage([&] { communicator.run(calls, stream); });
    } while (end_stage());
    span.reset();
}

} // namespace rondo::pytorch
