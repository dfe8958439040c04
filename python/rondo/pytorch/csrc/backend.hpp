// The c10d::Backend, for CPU and CUDA tensors.
#pragma once

#include "collectives.hpp"
#include "engine.hpp"
#include "rendezvous.hpp"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace rondo::pytorch {

class Backend final : public c10d::Backend {
  public:
    using Ptr = c10::intrusive_ptr<c10d::Backend>;
    using OptionsPtr = c10::intrusive_ptr<Options>;
    using Lists = std::vector<Tensors>;

    // It takes no operation until `connect` or `reconfigure`.
    Backend(int rank, int size, Milliseconds timeout);
    Backend(const std::shared_ptr<Engine> &engine, Milliseconds timeout);

    // Waits for all members.
    void connect(c10d::Store &store, const Group &group, Milliseconds timeout);

    std::shared_ptr<Engine> engine();

    // ---- Collectives. Some have newer names, which lead to these. ----

    WorkPtr allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override;
    WorkPtr allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &options) override;
    WorkPtr allreduce_coalesced(Tensors &tensors,
                                const c10d::AllreduceCoalescedOptions &options) override;
    WorkPtr reduce(Tensors &tensors, const c10d::ReduceOptions &options) override;
    WorkPtr reduce_scatter(Tensors &outputs, Lists &inputs,
                           const c10d::ReduceScatterOptions &options) override;
    WorkPtr _reduce_scatter_base(Tensor &output, Tensor &input,
                                 const c10d::ReduceScatterOptions &options) override;
    WorkPtr reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::ReduceScatterOptions &options) override;
    WorkPtr broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override;
    WorkPtr allgather(Lists &outputs, Tensors &inputs,
                      const c10d::AllgatherOptions &options) override;
    WorkPtr allgather_coalesced(Lists &outputs_by_rank, Tensors &inputs,
                                const c10d::AllgatherOptions &options) override;
    WorkPtr _allgather_base(Tensor &output, Tensor &input,
                            const c10d::AllgatherOptions &options) override;
    WorkPtr allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::AllgatherOptions &options) override;
    WorkPtr gather(Lists &outputs, Tensors &inputs, const c10d::GatherOptions &options) override;
    // NOLINTNEXTLINE(clang-diagnostic-inconsistent-missing-override): only newer PyTorch has it
    virtual WorkPtr gather_into_tensor(Tensor &output, Tensor &input,
                                       const c10d::GatherOptions &options);
    WorkPtr scatter(Tensors &outputs, Lists &inputs, const c10d::ScatterOptions &options) override;
    WorkPtr alltoall_base(Tensor &output, Tensor &input, std::vector<int64_t> &output_rows,
                          std::vector<int64_t> &input_rows,
                          const c10d::AllToAllOptions &options) override;
    WorkPtr alltoall(Tensors &outputs, Tensors &inputs,
                     const c10d::AllToAllOptions &options) override;
    WorkPtr barrier(const c10d::BarrierOptions &options) override;
    void monitoredBarrier(const c10d::BarrierOptions &options, bool waits_for_all) override;

    // ---- Sends and receives ----

    WorkPtr send(Tensors &tensors, int peer, int tag) override;
    WorkPtr recv(Tensors &tensors, int peer, int tag) override;
    WorkPtr recvAnysource(Tensors &tensors, int tag) override;

    bool supportsCoalescing() const override {
        return true;
    }
    void startCoalescing() override;
    WorkPtr endCoalescing() override;

    // ---- The group's life ----

    bool supportsSplitting() const override {
        return true;
    }
    Ptr split(const c10::intrusive_ptr<c10d::Store> &store, const std::vector<int> &ranks,
              const OptionsPtr &options) override;

    bool supportsShrinking() const override {
        return true;
    }
    Ptr shrink(const std::vector<int64_t> &excluded, int flags, const OptionsPtr &options) override;

#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override {
        return true;
    }
    c10d::ReconfigureHandle get_reconfigure_handle() const override;
    WorkPtr reconfigure(const c10d::ReconfigureOptions &options) override;
#endif

    void eagerConnectSingleDevice(at::Device device) override;
    void setTimeout(Milliseconds timeout) override;
    void shutdown() override;
    void abort() override;

    // The function is called once, at the first shutdown.
    void call_at_end(std::function<void()> function);

    const std::string getBackendName() const override {
        return "rondo";
    }
    OptionsPtr getBackendOptions() override;
    c10d::ErrorType getError() override;

    void setSequenceNumberForGroup() override {
    }
    uint64_t getSequenceNumberForGroup() override;

  private:
    // What one thread has called since it started coalescing.
    struct Coalescing {
        std::vector<WorkPtr> works;
        std::vector<Transfer> transfers;
        std::exception_ptr error;
    };

    struct CallOptions {
        template <typename Given> CallOptions(const Given &given);
        bool is_async;
        Milliseconds timeout;
    };

    WorkPtr launch(CallOptions options, c10::function_ref<Operation(const Collectives &)> make);
    WorkPtr launch(Kind kind, const Tensors &tensors, std::optional<int> peer, int tag);
    void connect_device_of(const Backend &other);
    void announce_end();
    Coalescing *coalescing();
    std::shared_ptr<Engine> engine_if_any();

    std::atomic<Milliseconds> timeout_;
    std::atomic<uint64_t> abort_count_ = 0;

    mutable std::mutex mutex_; // guards the next three
    std::shared_ptr<Engine> engine_;
    std::map<std::thread::id, Coalescing> coalescing_;
    std::function<void()> at_end_;

    // Only the calls that make groups use these, and one thread at a time makes those.
    std::optional<at::Device> connected_device_; // the one to connect without waiting for a tensor
    c10::intrusive_ptr<c10d::Store> last_split_store_;
    c10::weak_intrusive_ptr<c10d::Backend> last_split_{Ptr()};

    mutable std::once_flag has_own_store_;
    mutable std::optional<OwnStore> own_store_;
};

// Does what torch.ops.rondo.all_reduce_ would with these arguments, or gives false.
bool all_reduce_past_dispatcher(const pybind11::args &arguments);

} // namespace rondo::pytorch
