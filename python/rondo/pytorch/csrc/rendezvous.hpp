// How a group's ranks come by the id of their communicator.
#pragma once

#include "communicator.hpp"

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace rondo::pytorch {

// Gives all members one id, through a store that may hold the keys of earlier attempts and of other
// groups with the same name. `check_wanted` ends the wait by throwing.
rondo_unique_id share_id(c10d::Store &store, const Group &group, Seconds timeout,
                         const std::function<void()> &check_wanted);

// A store that this process serves, for ranks that share none.
class OwnStore {
  public:
    OwnStore();

    // No other store ever has the same one.
    const std::string &handle() const {
        return handle_;
    }

    static c10::intrusive_ptr<c10d::Store> connect(const std::string &handle, Seconds timeout);

  private:
    c10::intrusive_ptr<c10d::Store> server_;
    std::string handle_;
};

} // namespace rondo::pytorch
