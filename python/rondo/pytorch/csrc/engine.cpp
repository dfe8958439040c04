#include "engine.hpp"

namespace rondo::pytorch {

namespace {

Operation operation_for(const Transfer &transfer) {
    if (transfer.kind == Kind::SEND) {
        return {"send", c10d::OpType::SEND, transfer.tensor, transfer.tensor};
    }
    const char *name = transfer.peer == RONDO_ANY_RANK ? "recvAnySource" : "recv";
    return {name, c10d::OpType::RECV, transfer.tensor, transfer.tensor};
}

bool is_overwritten(const Transfer &send, const std::vector<Transfer> &transfers) {
    return std::any_of(transfers.begin(), transfers.end(), [&](const Transfer &other) {
        return other.kind == Kind::RECV && overlap(send.tensor, other.tensor);
    });
}

} // namespace

Engine::Engine(Group group, std::unique_ptr<Communicator> host, Seconds timeout)
    : group_(std::move(group)), host_(std::make_shared<Host>(std::move(host))), timeout_(timeout) {
}

Engine::~Engine() {
    try {
        leave();
    } catch (const std::exception &) {
        // Ctrl-C has ended the wait, and the communicators with it.
    }
}

std::shared_ptr<Device> Engine::device_in_use() {
    const std::lock_guard lock(mutex_);
    return device_;
}

// Rank 0 sends the id by way of the host's communicator.
std::shared_ptr<Device> Engine::connect(c10::Device device) try {
    const Tensor message = at::zeros({sizeof(rondo_unique_id)}, at::kByte);
    auto *id = static_cast<rondo_unique_id *>(message.data_ptr());
    if (group_.rank > 0) {
        transfer(*host_, Kind::RECV, message, 0, DEVICE_ID_TAG)->wait();
    } else if (group_.size() > 1) {
        check(rondo_unique_id_create(id));
        for (int peer = 1; peer < group_.size(); peer++) {
            transfer(*host_, Kind::SEND, message, peer, DEVICE_ID_TAG)->wait();
        }
    }
    auto communicator = std::make_unique<Communicator>(*id, group_, device.index());
    communicator->await_set_up(timeout_, [&] { host_->communicator().check_error(); });
    return std::make_shared<Device>(device, std::move(communicator));
} catch (const Error &error) {
    throw Error(error, "A group's first CUDA operation connects all of its ranks, which failed. ");
}

std::shared_ptr<Device> Engine::device(c10::Device wanted) {
    if (std::shared_ptr<Device> made = device_in_use()) {
        if (wanted != made->device()) {
            fail(RONDO_ERROR_ARGUMENT, "a tensor is on ", wanted, ", but this rank uses ",
                 made->device());
        }
        return made;
    }
    if (!wanted.is_cuda()) {
        fail(RONDO_ERROR_USAGE, "Rondo takes CPU and CUDA tensors, not those on ", wanted);
    }
    const WithoutGil released;
    const std::lock_guard connecting(connecting_);
    if (!device_in_use()) {
        const std::shared_ptr<Device> made = connect(wanted);
        const std::lock_guard lock(mutex_);
        device_ = made;
    }
    return device(wanted);
}

void Engine::number(Operation &operation, bool is_transfer) {
    operation.sequence_number = ++(is_transfer ? transfer_count_ : collective_count_);
    if (!at::hasCallbacks()) {
        return;
    }
    int64_t output_count = 0;
    for (const Tensor &result : operation.results) {
        output_count += result.numel();
    }
    const int peer = is_transfer && operation.calls.size() == 1 ? operation.calls[0].peer : -1;
    operation.span = std::make_unique<Span>(
        Span::Details{operation.name, group_, static_cast<int64_t>(operation.sequence_number),
                      is_transfer, Tensors(operation.inputs.begin(), operation.inputs.end()),
                      output_count, operation.device.is_cpu(), peer});
}

WorkPtr Engine::launch(Operation &&operation, bool is_async) {
    // Like NCCL's, a barrier also waits for the work on the current stream.
    if (operation.type == c10d::OpType::BARRIER) {
        if (const std::shared_ptr<Device> used = device_in_use()) {
            used->drain();
        }
    }
    const auto target = operation.device.is_cpu() ? nullptr : device(operation.device);
    number(operation, false);
    return target ? target->launch(std::move(operation), is_async)
                  : host_->launch_collective(std::move(operation), is_async);
}

uint64_t Engine::run_directly(const Call &call, bool ignores_other_threads) {
    if (at::hasCallbacks() || !host_->may_block(ignores_other_threads)) {
        return 0;
    }
    const uint64_t sequence_number = ++collective_count_;
    host_->communicator().run(call, nullptr);
    return sequence_number;
}

// As with NCCL, a CUDA tensor's tag is ignored.
Call &Engine::add_transfer(Operation &operation, const Transfer &transfer,
                           const Tensor &tensor) const {
    int peer = transfer.peer;
    if (tensor.is_cpu() && transfer.tag < 0) {
        fail(RONDO_ERROR_ARGUMENT, operation.name, ": the tag is ", transfer.tag,
             ", but must not be negative");
    }
    if (!tensor.is_cpu() && peer == RONDO_ANY_RANK) {
        if (group_.size() != 2) {
            fail(RONDO_ERROR_USAGE, "recv: a CUDA tensor cannot come from any rank; give src");
        }
        peer = 1 - group_.rank;
    }
    return transfer.kind == Kind::SEND ? operation.send(tensor, peer)
                                       : operation.recv(tensor, peer);
}

std::vector<WorkPtr> Engine::launch(const std::vector<Transfer> &transfers) {
    const BelowAutograd guard;
    std::vector<Operation> on_host;
    std::vector<const Transfer *> on_device;
    Tensors device_tensors;
    for (const Transfer &transfer : transfers) {
        if (!transfer.tensor.is_cpu()) {
            on_device.push_back(&transfer);
            device_tensors.push_back(transfer.tensor);
            continue;
        }
        Operation &operation = on_host.emplace_back(operation_for(transfer));
        const bool is_saved = transfer.kind == Kind::SEND && is_overwritten(transfer, transfers);
        const Tensor &tensor =
            is_saved ? operation.scratch.emplace_back(transfer.tensor.clone()) : transfer.tensor;
        add_transfer(operation, transfer, Tensor(tensor)).tag = transfer.tag;
    }
    std::optional<Operation> together;
    if (on_device.size() == 1) {
        together = operation_for(*on_device[0]);
    } else if (!on_device.empty()) {
        together.emplace("coalesced", c10d::OpType::COALESCED, device_tensors, device_tensors);
    }
    for (const Transfer *transfer : on_device) {
        add_transfer(*together, *transfer, transfer->tensor);
    }

    std::vector<WorkPtr> works;
    for (Operation &operation : on_host) {
        number(operation, true);
        works.push_back(host_->launch_transfer(std::move(operation)));
    }
    if (together) {
        const std::shared_ptr<Device> target = device(together->device);
        number(*together, true);
        works.push_back(target->launch(std::move(*together), true));
    }
    return works;
}

void Engine::monitored_barrier(Seconds timeout, bool waits_for_all) {
    pytorch::monitored_barrier(*host_, group_, monitored_barrier_count_++, timeout, waits_for_all);
}

// The ranks connect their devices anew, since a failure may have come while they did so.
std::shared_ptr<Engine> Engine::shrink(const std::vector<int> &excluded, bool revokes,
                                       Seconds timeout) {
    Group smaller{group_.name, RONDO_ANY_RANK, {}, group_.is_whole_job};
    for (int rank = 0; rank < group_.size(); rank++) {
        if (std::find(excluded.begin(), excluded.end(), rank) == excluded.end()) {
            smaller.rank = rank == group_.rank ? smaller.size() : smaller.rank;
            smaller.members.push_back(group_.is_whole_job ? smaller.size() : group_.members[rank]);
        }
    }
    if (smaller.rank == RONDO_ANY_RANK) {
        fail(RONDO_ERROR_ARGUMENT, "shrink: a rank that is excluded must not call it");
    }
    if (!revokes) {
        host_->drain();
    } else if (const std::shared_ptr<Device> used = device_in_use()) {
        used->communicator().abort();
    }
    auto child = std::make_unique<Communicator>(host_->communicator(), excluded, revokes, smaller);
    child->await_set_up(timeout, [] {});
    return std::make_shared<Engine>(std::move(smaller), std::move(child), timeout);
}

void Engine::check_error() {
    host_->communicator().check_error();
    if (const std::shared_ptr<Device> used = device_in_use()) {
        used->check_error();
    }
}

void Engine::set_timeout(Seconds timeout) {
    timeout_ = timeout;
    host_->communicator().set_timeout(timeout);
    if (const std::shared_ptr<Device> used = device_in_use()) {
        used->communicator().set_timeout(timeout);
    }
}

void Engine::close() {
    try {
        if (const std::shared_ptr<Device> used = device_in_use()) {
            used->communicator().close();
        }
        host_->close();
    } catch (const std::exception &) {
        abort();
        throw;
    }
}

void Engine::leave() {
    host_->has_work_under_way() ? abort() : close();
}

void Engine::abort() {
    if (const std::shared_ptr<Device> used = device_in_use()) {
        used->communicator().abort();
    }
    host_->abort();
}

} // namespace rondo::pytorch
