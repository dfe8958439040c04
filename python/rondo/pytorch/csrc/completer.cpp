#include "completer.hpp"

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <pthread.h>

namespace rondo::pytorch::completer {

namespace {

using Clock = std::chrono::steady_clock;

constexpr int MOST_IDLE_THREADS = 2;
constexpr Seconds EXIT_TIME{5};

class Pool {
  public:
    std::atomic<int> expected_count = 0;
    std::atomic<bool> is_stopped = false;

    void add(Seconds delay, Task task) {
        const std::lock_guard lock(mutex_);
        const auto due = Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
        tasks_.emplace(due, std::move(task));
        keep_one_idle();
        has_task_.notify_one();
    }

    void stop() {
        std::unique_lock lock(mutex_);
        is_stopped = true;
        has_finished_.wait_for(lock, EXIT_TIME, [&] { return running_count_ == 0; });
    }

  private:
    void keep_one_idle() {
        if (idle_count_ == 0 && !is_stopped) {
            std::thread(&Pool::serve, this).detach();
            idle_count_++;
        }
    }

    void serve() {
        pthread_setname_np(pthread_self(), "rondo-completer");
        std::unique_lock lock(mutex_);
        while (true) {
            if (tasks_.empty() || is_stopped) {
                has_task_.wait(lock);
            } else if (const auto due = tasks_.begin()->first; due > Clock::now()) {
                has_task_.wait_until(lock, due);
            } else {
                run_first(lock);
                if (idle_count_ >= MOST_IDLE_THREADS) {
                    return;
                }
                idle_count_++;
            }
        }
    }

    void run_first(std::unique_lock<std::mutex> &lock) {
        Task task = std::move(tasks_.extract(tasks_.begin()).mapped());
        idle_count_--;
        running_count_++;
        if (!tasks_.empty()) {
            keep_one_idle();
            has_task_.notify_one();
        }
        lock.unlock();
        task();
        task = nullptr; // the last reference to a tensor may take the GIL
        lock.lock();
        running_count_--;
        has_finished_.notify_all();
    }

    std::mutex mutex_;
    std::condition_variable has_task_;
    std::condition_variable has_finished_;
    std::multimap<Clock::time_point, Task> tasks_;
    int idle_count_ = 0;
    int running_count_ = 0;
};

// It is never freed, since its threads outlive the program. A forked child has none of them.
// NOLINTNEXTLINE(cert-err58-cpp): a process without memory for this could not go on
Pool *pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
    return new Pool;
}();

} // namespace

void expect() {
    pool->expected_count++;
}

void post(Task task) {
    pool->add(Seconds::zero(), [task = std::move(task)] {
        task();
        pool->expected_count--;
    });
}

void post_after(Seconds delay, Task task) {
    pool->add(delay, std::move(task));
}

bool is_idle() {
    return pool->expected_count == 0;
}

void stop() {
    const WithoutGil released;
    pool->stop();
}

bool has_stopped() {
    return pool->is_stopped;
}

} // namespace rondo::pytorch::completer
