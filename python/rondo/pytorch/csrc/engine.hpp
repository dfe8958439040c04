// A group's communicators, one for each device type, and the choice between them.
#pragma once

#include "device.hpp"
#include "host.hpp"

namespace rondo::pytorch {

struct Transfer {
    Kind kind;
    Tensor tensor;
    int peer; // or RONDO_ANY_RANK
    int tag;
};

class Engine {
  public:
    // `host` has been set up.
    Engine(Group group, std::unique_ptr<Communicator> host, Seconds timeout);
    ~Engine();

    const Group &group() const {
        return group_;
    }

    // The first call makes the communicator, and so waits for all ranks.
    std::shared_ptr<Device> device(c10::Device wanted);

    // Null until then.
    std::shared_ptr<Device> device_in_use();

    WorkPtr launch(Operation &&operation, bool is_async);

    // Makes a collective on the host without an operation's cost. Gives its sequence number, or 0
    // if it needs an operation after all.
    uint64_t run_directly(const Call &call, bool ignores_other_threads);

    // They run side by side, and a send gives what its tensor held before any of them. There is a
    // work for each transfer of a CPU tensor, and one for all the others.
    std::vector<WorkPtr> launch(const std::vector<Transfer> &transfers);

    void monitored_barrier(Seconds timeout, bool waits_for_all);

    std::shared_ptr<Engine> shrink(const std::vector<int> &excluded, bool revokes, Seconds timeout);

    uint64_t collective_count() const {
        return collective_count_;
    }

    void check_error();
    void set_timeout(Seconds timeout);
    void close();
    void abort();

    // Closes it if that waits for no other rank on the host, and otherwise aborts it.
    void leave();

  private:
    Call &add_transfer(Operation &operation, const Transfer &transfer, const Tensor &tensor) const;
    std::shared_ptr<Device> connect(c10::Device device);
    void number(Operation &operation, bool is_transfer);

    const Group group_;
    const std::shared_ptr<Host> host_;
    std::atomic<Seconds> timeout_;
    std::atomic<uint64_t> collective_count_ = 0;
    std::atomic<uint64_t> transfer_count_ = 0;
    std::atomic<uint32_t> monitored_barrier_count_ = 0;

    std::mutex connecting_; // held while the device's communicator is made
    std::mutex mutex_;      // guards the next one
    std::shared_ptr<Device> device_;
};

} // namespace rondo::pytorch
