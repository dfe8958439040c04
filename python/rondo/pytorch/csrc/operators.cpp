// torch.ops.rondo: blocking collectives without torch.distributed's Python. They return nothing, so
// torch.compile needs no fake kernels for them.
#include "backend.hpp"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/library.h>

namespace rondo::pytorch {

namespace {

constexpr const char *DEFAULT_GROUP = "0"; // as PyTorch calls it

c10d::ReduceOp::RedOpType operator_named(std::string_view name) {
    using Op = c10d::ReduceOp;
    static constexpr std::pair<std::string_view, Op::RedOpType> operators[] = {
        {"sum", Op::SUM}, {"avg", Op::AVG},   {"product", Op::PRODUCT}, {"min", Op::MIN},
        {"max", Op::MAX}, {"band", Op::BAND}, {"bor", Op::BOR},         {"bxor", Op::BXOR}};
    for (const auto &[known, op] : operators) {
        if (name == known) {
            return op;
        }
    }
    fail(RONDO_ERROR_ARGUMENT, "there is no operator \"", name,
         "\": use sum, avg, product, min, max, band, bor or bxor");
}

template <typename Options> Options blocking() {
    Options options;
    options.asyncOp = false;
    return options;
}

// Says whether it could be done so.
bool all_reduce_directly(c10d::Backend &backend, const Tensor &tensor, std::string_view op) {
    auto *ours = dynamic_cast<Backend *>(&backend);
    const auto call = ours ? plain_all_reduce(tensor, operator_named(op)) : std::nullopt;
    return call && ours->engine()->run_directly(*call, true);
}

// Says whether the dispatcher would go straight to the CPU's kernel: no mode, tracer or transform
// is active, and the tensor is of no subclass.
bool is_eager_cpu_tensor(PyObject *object) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet passed(
        {Key::CPU, Key::AutogradCPU, Key::AutocastCPU, Key::ADInplaceOrView, Key::BackendSelect});
    return THPVariable_CheckExact(object) && !at::impl::torch_function_mode_enabled() &&
           passed.isSupersetOf(THPVariable_Unpack(object).key_set() |
                               c10::impl::tls_local_dispatch_key_set().included_);
}

// Each takes its arguments as they lie on the dispatcher's stack.
using Collective = WorkPtr(c10d::Backend &backend, c10::IValue *arguments);

WorkPtr all_reduce(c10d::Backend &backend, c10::IValue *arguments) {
    const Tensor &tensor = arguments[0].toTensor();
    const std::string_view op = arguments[1].toStringView();
    if (all_reduce_directly(backend, tensor, op)) {
        return nullptr;
    }
    Tensors tensors{tensor};
    auto options = blocking<c10d::AllreduceOptions>();
    options.reduceOp = operator_named(op);
    return backend.allreduce(tensors, options);
}

WorkPtr reduce_scatter(c10d::Backend &backend, c10::IValue *arguments) {
    auto options = blocking<c10d::ReduceScatterOptions>();
    options.reduceOp = operator_named(arguments[2].toStringView());
    return backend._reduce_scatter_base(arguments[0].toTensor(), arguments[1].toTensor(), options);
}

WorkPtr all_gather(c10d::Backend &backend, c10::IValue *arguments) {
    return backend._allgather_base(arguments[0].toTensor(), arguments[1].toTensor(),
                                   blocking<c10d::AllgatherOptions>());
}

WorkPtr all_to_all(c10d::Backend &backend, c10::IValue *arguments) {
    std::vector<int64_t> even;
    return backend.alltoall_base(arguments[0].toTensor(), arguments[1].toTensor(), even, even,
                                 blocking<c10d::AllToAllOptions>());
}

WorkPtr broadcast(c10d::Backend &backend, c10::IValue *arguments) {
    Tensors tensors{arguments[0].toTensor()};
    auto options = blocking<c10d::BroadcastOptions>();
    options.rootRank = arguments[1].toInt();
    return backend.broadcast(tensors, options);
}

// Python calls operators with boxed arguments, so a boxed kernel is the shortest way.
template <Collective *collective> void kernel(const c10::OperatorHandle &op, c10::Stack *stack) {
    const size_t count = op.schema().arguments().size();
    c10::IValue *arguments = stack->data() + stack->size() - count;
    const auto group = c10d::resolve_process_group(arguments[count - 1].toStringRef());
    const auto backend = group->getBackend(arguments[0].toTensor().device().type());
    const WorkPtr work = collective(*backend, arguments);
    // Another backend may give a work that is still under way.
    if (work && !dynamic_cast<Work *>(work.get())) {
        work->wait();
    }
    stack->resize(stack->size() - count);
}

template <Collective *collective>
void define(torch::Library &library, const char *name, const char *arguments) {
    library.def(
        c10::str(name, '(', arguments, ", str group_name='", DEFAULT_GROUP, "') -> ()").c_str());
    for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
        library.impl(
            name,
            torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<kernel<collective>>()));
    }
    library.impl(
        name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

} // namespace

bool all_reduce_past_dispatcher(const pybind11::args &arguments) {
    const size_t count = arguments.size();
    const auto item = [&](size_t index) { return PyTuple_GET_ITEM(arguments.ptr(), index); };
    const auto text = [&](size_t index, const char *otherwise) -> const char * {
        if (index >= count) {
            return otherwise;
        }
        return PyUnicode_CheckExact(item(index)) ? PyUnicode_AsUTF8(item(index)) : nullptr;
    };
    const char *op = text(1, "sum");
    const char *group_name = text(2, DEFAULT_GROUP);
    if (count < 1 || count > 3 || !op || !group_name || !is_eager_cpu_tensor(item(0))) {
        PyErr_Clear(); // the dispatcher will find the fault again
        return false;
    }
    const Tensor &tensor = THPVariable_Unpack(item(0));
    const auto backend = c10d::resolve_process_group(group_name)->getBackend(c10::kCPU);
    const WithoutGil released;
    return all_reduce_directly(*backend, tensor, op);
}

TORCH_LIBRARY(rondo, library) {
    define<all_reduce>(library, "all_reduce_", "Tensor(a!) tensor, str op='sum'");
    define<reduce_scatter>(library, "reduce_scatter_",
                           "Tensor(a!) output, Tensor input, str op='sum'");
    define<all_gather>(library, "all_gather_", "Tensor(a!) output, Tensor input");
    define<all_to_all>(library, "all_to_all_", "Tensor(a!) output, Tensor input");
    define<broadcast>(library, "broadcast_", "Tensor(a!) tensor, int root");
}

} // namespace rondo::pytorch
