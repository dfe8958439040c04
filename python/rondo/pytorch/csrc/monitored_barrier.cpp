// Every rank reports to rank 0, which sends all of them its verdict. The errors keep the phrases of
// Gloo's that programs look for.
#include "host.hpp"

namespace rondo::pytorch {

namespace {

constexpr int32_t ALL_CAME = -1; // any other verdict is the first rank that did not
constexpr uint32_t BARRIER_TAG_COUNT = 1U << 30;

Tensor new_message(int32_t value) {
    return at::full({1}, value, at::kInt);
}

void report(Host &host, const Group &group, uint32_t tag) {
    const Tensor verdict = new_message(ALL_CAME);
    try {
        transfer(host, Kind::SEND, new_message(0), 0, tag)->wait();
        transfer(host, Kind::RECV, verdict, 0, tag)->wait();
        if (verdict.item<int32_t>() == ALL_CAME) {
            return;
        }
        fail(RONDO_ERROR_TIMEOUT, "rank ", verdict.item<int32_t>(), " did not come in time");
    } catch (const Error &error) {
        throw Error(error,
                    c10::str("Rank ", group.rank, " successfully reached monitoredBarrier, ",
                             "but received errors while waiting for send/recv from rank 0. "));
    }
}

// Gives the ranks that did not report, and in `cause` the first error other than being late.
std::vector<int> collect_reports(Host &host, const Group &group, uint32_t tag, Seconds timeout,
                                 bool waits_for_all, std::string &cause) {
    const Wait wait(timeout);
    std::vector<WorkPtr> receives;
    for (int peer = 1; peer < group.size(); peer++) {
        receives.push_back(transfer(host, Kind::RECV, new_message(0), peer, tag));
    }
    std::vector<int> missing;
    for (int peer = 1; peer < group.size() && (waits_for_all || missing.empty()); peer++) {
        const auto left = std::chrono::ceil<Milliseconds>(timeout - wait.elapsed());
        try {
            receives[peer - 1]->wait(std::max(left, Milliseconds(1)));
        } catch (const Error &error) {
            missing.push_back(peer);
            if (cause.empty() && error.status() != RONDO_ERROR_TIMEOUT) {
                cause = c10::str(". ", error.what());
            }
        }
    }
    for (const WorkPtr &receive : receives) {
        receive->abort();
    }
    return missing;
}

} // namespace

void monitored_barrier(Host &host, const Group &group, uint32_t number, Seconds timeout,
                       bool waits_for_all) {
    const uint32_t tag = FIRST_BARRIER_TAG + number % BARRIER_TAG_COUNT;
    if (group.rank > 0) {
        report(host, group, tag);
        return;
    }
    std::string cause;
    const std::vector<int> missing =
        collect_reports(host, group, tag, timeout, waits_for_all, cause);
    const Tensor verdict = new_message(missing.empty() ? ALL_CAME : missing[0]);
    std::vector<WorkPtr> sends;
    for (int peer = 1; peer < group.size(); peer++) {
        try {
            sends.push_back(transfer(host, Kind::SEND, verdict, peer, tag));
        } catch (const Error &) {
            if (missing.empty()) {
                throw;
            }
        }
    }
    if (!missing.empty()) {
        const auto milliseconds = std::chrono::round<Milliseconds>(timeout).count();
        fail(RONDO_ERROR_TIMEOUT, "Rank 0 timed out in monitoredBarrier. ",
             waits_for_all ? "Ranks " : "Rank ", c10::Join(", ", missing),
             " failed to pass monitoredBarrier in ", milliseconds, " ms", cause);
    }
    for (const WorkPtr &send : sends) {
        send->wait();
    }
}

} // namespace rondo::pytorch
