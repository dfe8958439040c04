// The exception that stands for a status of the library. module.cpp turns it into Python's.
#pragma once

#include <rondo.h>

#include <c10/util/StringUtil.h>

#include <stdexcept>
#include <string>

namespace rondo::pytorch {

class Error : public std::runtime_error {
  public:
    Error(rondo_status status, const std::string &text)
        : std::runtime_error(opening_for(status) + text), status_(status) {
    }

    Error(const Error &cause, const std::string &context)
        : std::runtime_error(context + cause.what()), status_(cause.status_) {
    }

    rondo_status status() const {
        return status_;
    }

  private:
    // Programs that were written for Gloo tell its failures apart by these words and their spaces.
    static const char *opening_for(rondo_status status) {
        if (status == RONDO_ERROR_PEER) {
            return "Rondo: Connection closed by peer: ";
        }
        return status == RONDO_ERROR_TIMEOUT ? "Rondo: Timed out waiting: " : "";
    }

    rondo_status status_;
};

template <typename... Parts> [[noreturn]] void fail(rondo_status status, const Parts &...parts) {
    throw Error(status, c10::str(parts...));
}

// Throws if `status` is an error, and otherwise says whether the work is complete.
inline bool check(rondo_status status) {
    if (status > RONDO_IN_PROGRESS) {
        throw Error(status, rondo_last_error());
    }
    return status == RONDO_OK;
}

} // namespace rondo::pytorch
