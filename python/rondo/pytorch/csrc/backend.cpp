#include "backend.hpp"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <numeric>

namespace rondo::pytorch {

namespace {

constexpr int SHRINK_ABORT = 1; // as in torch.distributed

template <typename Item> const Item &only(const std::vector<Item> &items) {
    if (items.size() != 1) {
        fail(RONDO_ERROR_USAGE, "a rank passes one tensor or list to a call, not ", items.size());
    }
    return items[0];
}

// A rank that is not the root passes no list.
at::TensorList only_or_none(const std::vector<Tensors> &lists) {
    return lists.empty() ? at::TensorList() : only(lists);
}

} // namespace

Backend::Backend(int rank, int size, Milliseconds timeout)
    : c10d::Backend(rank, size), timeout_(timeout) {
}

Backend::Backend(const std::shared_ptr<Engine> &engine, Milliseconds timeout)
    : Backend(engine->group().rank, engine->group().size(), timeout) {
    engine_ = engine;
}

void Backend::connect(c10d::Store &store, const Group &group, Milliseconds timeout) {
    const WithoutGil released;
    const auto check_wanted = [this, aborts = abort_count_.load()] {
        if (abort_count_ != aborts) {
            fail(RONDO_ERROR_ABORTED, "the group was aborted while its ranks met");
        }
    };
    const rondo_unique_id id = share_id(store, group, timeout, check_wanted);
    auto host = std::make_unique<Communicator>(id, group, RONDO_DEVICE_HOST);
    host->await_set_up(timeout, check_wanted);
    const auto engine = std::make_shared<Engine>(group, std::move(host), timeout);
    if (timeout != timeout_.load()) {
        engine->set_timeout(timeout_.load());
    }
    const std::lock_guard lock(mutex_);
    engine_ = engine;
}

std::shared_ptr<Engine> Backend::engine_if_any() {
    const std::lock_guard lock(mutex_);
    return engine_;
}

std::shared_ptr<Engine> Backend::engine() {
    std::shared_ptr<Engine> engine = engine_if_any();
    if (!engine) {
        fail(RONDO_ERROR_USAGE,
             "the process group is not initialized until a reconfigure succeeds");
    }
    return engine;
}

// ---- Collectives ----

template <typename Given>
Backend::CallOptions::CallOptions(const Given &given)
    : is_async(given.asyncOp), timeout(given.timeout) {
    if constexpr (requires { given.config; }) {
        if (given.config) {
            fail(RONDO_ERROR_USAGE, "Rondo takes no config for a single collective");
        }
    }
}

WorkPtr Backend::launch(CallOptions options,
                        c10::function_ref<Operation(const Collectives &)> make) {
    const BelowAutograd guard;
    const std::shared_ptr<Engine> used = engine();
    Operation operation = make(Collectives(used->group()));
    if (options.timeout > kNoTimeout) {
        operation.timeout = options.timeout;
    }
    WorkPtr work = used->launch(std::move(operation), options.is_async);
    if (Coalescing *open = coalescing()) {
        open->works.push_back(work);
    }
    return work;
}

WorkPtr Backend::allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) {
    if (only(tensors).is_sparse()) {
        return allreduce_sparse(tensors, options);
    }
    const CallOptions given(options);
    const bool may_be_direct = !given.is_async && given.timeout <= kNoTimeout;
    if (const auto call =
            may_be_direct ? plain_all_reduce(tensors[0], options.reduceOp) : std::nullopt) {
        if (const uint64_t sequence_number = engine()->run_directly(*call, false)) {
            // Like NCCL's, it gives torch.distributed no work, which would cost more than the call.
            // But a group without a name is some wrapper's, which may expect what Gloo gives, and
            // the registry of wait_tensor would keep a null one.
            if (!getGroupUid().empty() && !c10d::allow_inflight_collective_as_graph_input()) {
                return nullptr;
            }
            return c10::make_intrusive<Work>(c10d::OpType::ALLREDUCE, tensors, sequence_number);
        }
    }
    return launch(options, [&](auto &make) { return make.all_reduce(tensors, options.reduceOp); });
}

WorkPtr Backend::allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &options) {
    return launch(options, [&](auto &make) {
        return make.all_reduce_sparse(only(tensors), options.reduceOp);
    });
}

WorkPtr Backend::allreduce_coalesced(Tensors &tensors,
                                     const c10d::AllreduceCoalescedOptions &options) {
    return launch(options, [&](auto &make) { return make.all_reduce(tensors, options.reduceOp); });
}

WorkPtr Backend::reduce(Tensors &tensors, const c10d::ReduceOptions &options) {
    return launch(options, [&](auto &make) {
        return make.reduce(only(tensors), options.reduceOp, options.rootRank);
    });
}

WorkPtr Backend::reduce_scatter(Tensors &outputs, Lists &inputs,
                                const c10d::ReduceScatterOptions &options) {
    return launch(options, [&](auto &make) {
        return make.reduce_scatter_list(only(outputs), only(inputs), options.reduceOp);
    });
}

WorkPtr Backend::_reduce_scatter_base(Tensor &output, Tensor &input,
                                      const c10d::ReduceScatterOptions &options) {
    return launch(options,
                  [&](auto &make) { return make.reduce_scatter(output, input, options.reduceOp); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                                 const c10d::ReduceScatterOptions &options) {
    return launch(options, [&](auto &make) {
        return make.reduce_scatter(outputs, inputs, options.reduceOp);
    });
}

WorkPtr Backend::broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) {
    return launch(options,
                  [&](auto &make) { return make.broadcast(only(tensors), options.rootRank); });
}

WorkPtr Backend::allgather(Lists &outputs, Tensors &inputs, const c10d::AllgatherOptions &options) {
    return launch(options, [&](auto &make) { return make.all_gather_lists(outputs, inputs); });
}

WorkPtr Backend::allgather_coalesced(Lists &outputs_by_rank, Tensors &inputs,
                                     const c10d::AllgatherOptions &options) {
    Lists outputs_by_input(inputs.size());
    for (const Tensors &outputs : outputs_by_rank) {
        if (outputs.size() != inputs.size()) {
            fail(RONDO_ERROR_ARGUMENT, "all_gather: there are ", inputs.size(),
                 " inputs, but a rank's list has ", outputs.size(), " outputs");
        }
        for (size_t i = 0; i < inputs.size(); i++) {
            outputs_by_input[i].push_back(outputs[i]);
        }
    }
    return allgather(outputs_by_input, inputs, options);
}

WorkPtr Backend::_allgather_base(Tensor &output, Tensor &input,
                                 const c10d::AllgatherOptions &options) {
    return launch(options, [&](auto &make) { return make.all_gather(output, input); });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                                 const c10d::AllgatherOptions &options) {
    return launch(options, [&](auto &make) { return make.all_gather(outputs, inputs); });
}

WorkPtr Backend::gather(Lists &outputs, Tensors &inputs, const c10d::GatherOptions &options) {
    return launch(options, [&](auto &make) {
        return make.gather_list(only_or_none(outputs), only(inputs), options.rootRank);
    });
}

WorkPtr Backend::gather_into_tensor(Tensor &output, Tensor &input,
                                    const c10d::GatherOptions &options) {
    return launch(options,
                  [&](auto &make) { return make.gather(output, input, options.rootRank); });
}

WorkPtr Backend::scatter(Tensors &outputs, Lists &inputs, const c10d::ScatterOptions &options) {
    return launch(options, [&](auto &make) {
        return make.scatter(only(outputs), only_or_none(inputs), options.rootRank);
    });
}

WorkPtr Backend::alltoall_base(Tensor &output, Tensor &input, std::vector<int64_t> &output_rows,
                               std::vector<int64_t> &input_rows,
                               const c10d::AllToAllOptions &options) {
    return launch(options, [&](auto &make) {
        return make.all_to_all(output, input, output_rows, input_rows);
    });
}

WorkPtr Backend::alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &options) {
    return launch(options, [&](auto &make) { return make.all_to_all_lists(outputs, inputs); });
}

WorkPtr Backend::barrier(const c10d::BarrierOptions &options) {
    return launch(options, [&](auto &make) { return make.barrier(); });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions &options, bool waits_for_all) {
    const bool is_given = options.timeout != c10d::kUnsetTimeout;
    engine()->monitored_barrier(is_given ? options.timeout : timeout_.load(), waits_for_all);
}

// ---- Sends and receives ----

Backend::Coalescing *Backend::coalescing() {
    const std::lock_guard lock(mutex_);
    const auto found = coalescing_.find(std::this_thread::get_id());
    return found == coalescing_.end() ? nullptr : &found->second;
}

// While coalescing, it gives no work, and keeps an error for the end: PyTorch would otherwise never
// end the coalescing, and would go on to skip the group's all-reduces.
WorkPtr Backend::launch(Kind kind, const Tensors &tensors, std::optional<int> peer, int tag) {
    Coalescing *open = coalescing();
    try {
        const std::shared_ptr<Engine> used = engine();
        const char *name = kind == Kind::SEND ? "send" : "recv";
        const int rank =
            peer ? Collectives(used->group()).checked_rank(name, *peer) : RONDO_ANY_RANK;
        const Transfer transfer{kind, only(tensors), rank, tag};
        if (!open) {
            return used->launch({transfer})[0];
        }
        open->transfers.push_back(transfer);
    } catch (const Error &) {
        if (!open) {
            throw;
        }
        open->error = std::current_exception();
    }
    return nullptr;
}

WorkPtr Backend::send(Tensors &tensors, int peer, int tag) {
    return launch(Kind::SEND, tensors, peer, tag);
}

WorkPtr Backend::recv(Tensors &tensors, int peer, int tag) {
    return launch(Kind::RECV, tensors, peer, tag);
}

WorkPtr Backend::recvAnysource(Tensors &tensors, int tag) {
    return launch(Kind::RECV, tensors, std::nullopt, tag);
}

void Backend::startCoalescing() {
    Coalescing abandoned;
    const std::lock_guard lock(mutex_);
    std::swap(abandoned, coalescing_[std::this_thread::get_id()]);
}

WorkPtr Backend::endCoalescing() {
    std::unique_lock lock(mutex_);
    const auto entry = coalescing_.extract(std::this_thread::get_id());
    lock.unlock();
    if (!entry) {
        fail(RONDO_ERROR_USAGE, "this thread has not started coalescing");
    }
    Coalescing &ended = entry.mapped();
    if (ended.error) {
        std::rethrow_exception(ended.error);
    }
    if (!ended.transfers.empty()) {
        const std::vector<WorkPtr> more = engine()->launch(ended.transfers);
        ended.works.insert(ended.works.end(), more.begin(), more.end());
    }
    return c10::make_intrusive<JoinedWork>(std::move(ended.works));
}

// ---- The group's life ----

// Only the members take part. PyTorch may ask once for each device type, with the same store.
Backend::Ptr Backend::split(const c10::intrusive_ptr<c10d::Store> &store,
                            const std::vector<int> &ranks, const OptionsPtr &options) {
    const Group parent = engine()->group();
    Group group{options->group_name, RONDO_ANY_RANK, {}, false};
    for (const int rank : ranks) {
        group.rank = rank == parent.rank ? group.size() : group.rank;
        group.members.push_back(parent.members[Collectives(parent).checked_rank("split", rank)]);
    }
    if (group.rank == RONDO_ANY_RANK) {
        return nullptr;
    }
    if (Ptr made = store == last_split_store_ ? last_split_.lock() : nullptr) {
        return made;
    }
    const auto child = c10::make_intrusive<Backend>(group.rank, group.size(), options->timeout);
    child->connect(*store, group, options->timeout);
    child->connect_device_of(*this);
    last_split_store_ = store;
    last_split_ = Ptr(child);
    return child;
}

Backend::Ptr Backend::shrink(const std::vector<int64_t> &excluded, int flags,
                             const OptionsPtr &options) {
    const WithoutGil released;
    const Milliseconds timeout = options ? options->timeout : timeout_.load();
    const auto child = c10::make_intrusive<Backend>(
        engine()->shrink({excluded.begin(), excluded.end()}, flags & SHRINK_ABORT, timeout),
        timeout);
    child->connect_device_of(*this);
    return child;
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE

c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
    std::call_once(has_own_store_, [&] { own_store_.emplace(); });
    return own_store_->handle();
}

// The ranks meet in the store of the first one.
WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions &options) {
    const WithoutGil released;
    auto handles = std::visit(
        [](const auto &given) { return std::vector<std::string>(given.begin(), given.end()); },
        options.handles);
    if (!std::holds_alternative<std::vector<std::string>>(options.handles)) {
        std::sort(handles.begin(), handles.end());
    }
    const std::string own = get_reconfigure_handle();
    if (std::count(handles.begin(), handles.end(), own) != 1) {
        fail(RONDO_ERROR_ARGUMENT, "reconfigure: the handles must include this group's own, once");
    }
    const auto rank = std::find(handles.begin(), handles.end(), own) - handles.begin();
    Group group{getGroupUid(), static_cast<int>(rank), std::vector<int>(handles.size()), true};
    std::iota(group.members.begin(), group.members.end(), 0);

    std::unique_lock lock(mutex_);
    std::shared_ptr<Engine> earlier = std::move(engine_);
    lock.unlock();
    if (earlier) {
        earlier->leave();
    }
    const Milliseconds timeout = options.timeout.value_or(timeout_.load());
    c10d::PrefixStore store(c10::str(options.uuid, '/', c10::sha1(c10::Join(",", handles)).str()),
                            OwnStore::connect(handles[0], timeout));
    connect(store, group, timeout);
    rank_ = group.rank;
    size_ = group.size();
    connect_device_of(*this);
    return c10::make_intrusive<Work>(c10d::OpType::UNKNOWN, Tensors());
}

#endif

void Backend::connect_device_of(const Backend &other) {
    if (other.connected_device_) {
        eagerConnectSingleDevice(*other.connected_device_);
    }
}

void Backend::eagerConnectSingleDevice(at::Device device) {
    if (device.is_cpu()) {
        return;
    }
    connected_device_ = device;
    if (const std::shared_ptr<Engine> used = engine_if_any()) {
        used->device(device);
    }
}

void Backend::setTimeout(Milliseconds timeout) {
    timeout_ = timeout;
    if (const std::shared_ptr<Engine> used = engine_if_any()) {
        used->set_timeout(timeout);
    }
}

void Backend::call_at_end(std::function<void()> function) {
    const std::lock_guard lock(mutex_);
    at_end_.swap(function);
}

void Backend::announce_end() {
    std::function<void()> function;
    std::unique_lock lock(mutex_);
    function.swap(at_end_);
    lock.unlock();
    if (function) {
        function();
    }
}

void Backend::shutdown() {
    announce_end();
    if (const std::shared_ptr<Engine> used = engine_if_any()) {
        used->close();
    }
}

void Backend::abort() {
    abort_count_++;
    if (const std::shared_ptr<Engine> used = engine_if_any()) {
        used->abort();
    }
}

// It is a copy, since PyTorch changes it when it splits the group.
Backend::OptionsPtr Backend::getBackendOptions() {
    auto options = c10::make_intrusive<Options>(getBackendName(), timeout_.load());
    options->group_name = getGroupUid();
    if (const std::shared_ptr<Engine> used = engine_if_any()) {
        const std::vector<int> &members = used->group().members;
        options->global_ranks_in_group.assign(members.begin(), members.end());
    }
    return options;
}

c10d::ErrorType Backend::getError() {
    try {
        if (const std::shared_ptr<Engine> used = engine_if_any()) {
            used->check_error();
        }
    } catch (const Error &error) {
        return error.status() == RONDO_ERROR_TIMEOUT ? c10d::ErrorType::TIMEOUT
                                                     : c10d::ErrorType::COMM_ERROR;
    }
    return c10d::ErrorType::SUCCESS;
}

uint64_t Backend::getSequenceNumberForGroup() {
    const std::shared_ptr<Engine> used = engine_if_any();
    return used ? used->collective_count() : 0;
}

} // namespace rondo::pytorch
