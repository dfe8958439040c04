// Gives a PyTorch that was built without CUDA a device "cuda", on the simulator's driver.
//
// Streams and events are the simulator's. Tensors lie in pinned memory, so that copies can be host
// functions in stream order. Every other operator waits for the stream and runs on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

extern "C" {
#include "sim/driver/api.h"
}

#define CU(call) TORCH_CHECK((call) == CU_SUCCESS, #call " failed")

namespace {

using at::Tensor;

c10::Device device(c10::kCUDA, 0);
cu_context context;
thread_local cu_stream current = nullptr;
std::atomic<bool> is_capturing = false;

cu_stream handle_of(const c10::Stream &stream) {
    CU(cuCtxSetCurrent(context));
    return reinterpret_cast<cu_stream>(stream.id());
}

c10::Stream stream_of(cu_stream handle) {
    return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
}

cu_stream current_stream() {
    return handle_of(stream_of(current));
}

// Memory is never freed. PyTorch's allocator would give a block to the next tensor of its stream,
// unless another stream is recorded for it. So such a block is overwritten.
struct Block {
    void *memory;
    size_t bytes;
    cu_stream stream;
    bool has_other_stream;
};

void release(void *given) {
    const std::unique_ptr<Block> block(static_cast<Block *>(given));
    if (!block->has_other_stream && !is_capturing) {
        cuCtxSetCurrent(context);
        cuMemsetD8Async(reinterpret_cast<cu_address>(block->memory), 0xEE, block->bytes,
                        block->stream);
    }
}

struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        constexpr size_t ALIGNMENT = 512;
        constexpr size_t POOL_BYTES = size_t{1} << 30;
        static char *const pool = [] {
            void *memory = nullptr;
            CU(cuCtxSetCurrent(context));
            CU(cuMemAllocHost_v2(&memory, POOL_BYTES));
            return static_cast<char *>(memory);
        }();
        static std::atomic<size_t> used = 0;
        const size_t offset = used.fetch_add((bytes / ALIGNMENT + 1) * ALIGNMENT);
        TORCH_CHECK(offset + bytes <= POOL_BYTES, "the simulated GPU is out of memory");
        auto *block = new Block{pool + offset, bytes, current, is_capturing};
        return {block->memory, block, release, device};
    }

    void copy_data(void *, const void *, size_t) const override {
        TORCH_CHECK(false, "the simulated GPU has no lazy copies");
    }
} allocator;

struct Runtime : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override {
        return c10::kCUDA;
    }
    c10::Device exchangeDevice(c10::Device) const override {
        return device;
    }
    c10::Device getDevice() const override {
        return device;
    }
    void setDevice(c10::Device) const override {
    }
    void uncheckedSetDevice(c10::Device) const noexcept override {
    }
    c10::DeviceIndex deviceCount() const noexcept override {
        return static_cast<c10::DeviceIndex>(device.index() + 1);
    }

    c10::Stream getStream(c10::Device) const override {
        return stream_of(current);
    }
    c10::Stream getDefaultStream(c10::Device) const override {
        return stream_of(nullptr);
    }
    c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
        cu_stream stream = nullptr;
        CU(cuCtxSetCurrent(context));
        CU(cuStreamCreate(&stream, CU_STREAM_NONBLOCKING));
        return stream_of(stream);
    }
    c10::Stream exchangeStream(c10::Stream stream) const override {
        return stream_of(std::exchange(current, handle_of(stream)));
    }
    void *getStreamNativeHandle(const c10::Stream stream) const override {
        return handle_of(stream);
    }
    bool queryStream(const c10::Stream &stream) const override {
        return cuStreamQuery(handle_of(stream)) == CU_SUCCESS;
    }
    void synchronizeStream(const c10::Stream &stream) const override {
        CU(cuStreamSynchronize(handle_of(stream)));
    }

    void record(void **event, const c10::Stream &stream, const c10::DeviceIndex,
                const c10::EventFlag) const override {
        const cu_stream handle = handle_of(stream);
        if (!*event) {
            CU(cuEventCreate(reinterpret_cast<cu_event *>(event), CU_EVENT_NO_TIMING));
        }
        CU(cuEventRecord(static_cast<cu_event>(*event), handle));
    }
    void block(void *event, const c10::Stream &stream) const override {
        CU(cuStreamWaitEvent(handle_of(stream), static_cast<cu_event>(event), 0));
    }
    bool queryEvent(void *event) const override {
        return cuEventQuery(static_cast<cu_event>(event)) == CU_SUCCESS;
    }
    void destroyEvent(void *event, const c10::DeviceIndex) const noexcept override {
        cuEventDestroy_v2(static_cast<cu_event>(event));
    }

    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        auto *block = data.cast_context<Block>(release);
        block->has_other_stream |= block->stream != handle_of(stream);
    }
};

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device>, std::optional<bool>) {
    return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                             c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                             c10::dtype_or_default(dtype));
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
    return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                     c10::dtype_or_default(dtype), format);
}

// PyTorch resizes only outputs that are still empty.
const Tensor &resize(const Tensor &tensor, at::IntArrayRef sizes,
                     std::optional<at::MemoryFormat> format) {
    if (tensor.sizes() != sizes) {
        const Tensor fresh = empty(sizes, tensor.scalar_type(), {}, {}, {}, format);
        tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, fresh.strides(), 0);
    }
    return tensor;
}

Tensor seen_from_cpu(const Tensor &tensor) {
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
}

Tensor &copy(Tensor &to, const Tensor &from, bool) {
    using Pair = std::pair<Tensor, Tensor>;
    const auto run = [](void *given) {
        const c10::InferenceMode any_tensor;
        static_cast<Pair *>(given)->first.copy_(static_cast<Pair *>(given)->second);
    };
    // It is never freed, since a graph may run it again.
    CU(cuLaunchHostFunc(current_stream(), run, new Pair(seen_from_cpu(to), seen_from_cpu(from))));
    if (to.is_cpu() || from.is_cpu()) {
        CU(cuStreamSynchronize(current_stream()));
    }
    return to;
}

Tensor resize_and_copy(const Tensor &from, const Tensor &to) {
    return resize(to, from.sizes(), {}).copy_(from);
}

void run_on_cpu(const c10::OperatorHandle &op, c10::Stack *stack) {
    at::native::cpu_fallback(op, stack);
}

} // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Runtime);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("resize_", resize);
    library.impl("copy_", copy);
    library.impl("_copy_from_and_resize", resize_and_copy);
    library.impl("as_strided", at::native::as_strided_tensorimpl);
    library.impl("view", at::native::view);
    library.impl("view_as_real", at::native::view_as_real);
    library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

// ---- For simulated_cuda.py ----

extern "C" void use_gpu(int ordinal) {
    device = c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(ordinal));
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context, ordinal));
    CU(cuCtxSetCurrent(context));
}

extern "C" void begin_capture() {
    CU(cuCtxSynchronize());
    CU(cuStreamCreate(&current, CU_STREAM_NONBLOCKING));
    CU(cuStreamBeginCapture_v2(current, CU_CAPTURE_MODE_THREAD_LOCAL));
    is_capturing = true;
}

extern "C" cu_graph_exec end_capture() {
    cu_graph graph = nullptr;
    cu_graph_exec instance = nullptr;
    CU(cuStreamEndCapture(std::exchange(current, nullptr), &graph));
    is_capturing = false;
    CU(cuGraphInstantiateWithFlags(&instance, graph, 0));
    CU(cuGraphDestroy(graph));
    return instance;
}

extern "C" void replay(cu_graph_exec instance) {
    CU(cuGraphLaunch(instance, current_stream()));
}
