// Waits that get on with Python: they let go of the GIL, and Ctrl-C ends them.
#pragma once

#include <rondo.h>

#include <pybind11/pybind11.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <functional>
#include <limits>
#include <sys/syscall.h>
#include <thread>
#include <unistd.h>

namespace rondo::pytorch {

using Seconds = std::chrono::duration<double>;

constexpr Seconds FOREVER{std::numeric_limits<double>::infinity()};
constexpr Seconds SIGNAL_CHECK_PERIOD{0.05};

// PyTorch and the library both write "no limit" as zero.
inline Seconds limit_of(Seconds timeout) {
    return timeout > Seconds::zero() ? timeout : FOREVER;
}

inline bool has_gil() {
    return Py_IsInitialized() && PyGILState_Check();
}

// Python handles signals on this thread alone.
inline bool is_main_thread() {
    return syscall(SYS_gettid) == getpid() && Py_IsInitialized();
}

// It needs no GIL, since it reads no other thread's state.
inline bool is_only_python_thread() {
    PyThreadState *own = PyGILState_GetThisThreadState();
    return own && PyInterpreterState_ThreadHead(own->interp) == own && !PyThreadState_Next(own);
}

// Lets go of the GIL, if this thread has it.
class WithoutGil {
  public:
    WithoutGil() : state_(has_gil() ? PyEval_SaveThread() : nullptr) {
    }
    WithoutGil(const WithoutGil &) = delete;

    // When Python is exiting, it may end the thread by unwinding through this.
    ~WithoutGil() noexcept(false) {
        if (state_) {
            PyEval_RestoreThread(state_);
        }
    }

  private:
    PyThreadState *state_;
};

// The clock of one wait, which its owner makes in slices.
class Wait {
  public:
    explicit Wait(Seconds limit) : limit_(limit) {
    }

    Seconds elapsed() const {
        return std::chrono::steady_clock::now() - start_;
    }

    Seconds slice() const {
        return std::clamp(limit_ - elapsed(), Seconds::zero(), SIGNAL_CHECK_PERIOD);
    }

    // Runs Python's signal handlers, which may throw, and says whether time is left.
    bool goes_on() {
        const Seconds now = elapsed();
        if (now - last_check_ >= SIGNAL_CHECK_PERIOD && is_main_thread()) {
            last_check_ = now;
            const pybind11::gil_scoped_acquire gil;
            if (PyErr_CheckSignals() != 0) {
                throw pybind11::error_already_set();
            }
        }
        return now < limit_;
    }

  private:
    const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
    const Seconds limit_;
    Seconds last_check_{0};
};

// Says whether `is_done` came true in time. It sleeps for a tenth of the time waited.
inline bool poll(const std::function<bool()> &is_done, Seconds limit, Seconds longest_sleep) {
    constexpr Seconds spin_time{1e-3};
    const WithoutGil released;
    Wait wait(limit);
    while (!is_done()) {
        if (!wait.goes_on()) {
            return false;
        }
        if (wait.elapsed() > spin_time) {
            std::this_thread::sleep_for(std::min(wait.elapsed() / 10, longest_sleep));
        }
    }
    return true;
}

// Lets Ctrl-C end the blocking calls of the library that this thread makes meanwhile. A program's
// own handlers run after the call, since they could not use the library from within it.
class CtrlC {
  public:
    CtrlC() {
        rondo_thread_set_interrupt(is_pressed, this);
    }
    CtrlC(const CtrlC &) = delete;

    ~CtrlC() {
        rondo_thread_set_interrupt(nullptr, nullptr);
    }

    void throw_if_pressed() const {
        if (was_pressed_) {
            const pybind11::gil_scoped_acquire gil;
            PyErr_SetNone(PyExc_KeyboardInterrupt);
            throw pybind11::error_already_set();
        }
    }

  private:
    static int is_pressed(void *context) {
        if (!is_main_thread()) {
            return false;
        }
        const pybind11::gil_scoped_acquire gil;
        // Unlike `signal`, this module runs no Python, and so no handler.
        const auto signal = pybind11::module_::import("_signal");
        const bool raises = signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
        return static_cast<CtrlC *>(context)->was_pressed_ |= raises && PyOS_InterruptOccurred();
    }

    bool was_pressed_ = false;
};

} // namespace rondo::pytorch
