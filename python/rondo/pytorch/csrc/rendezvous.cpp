// Each rank but the first draws a token, and asks with it. Rank 0 answers under whatever token it
// finds, until the rank says that it has the answer. A token that an earlier attempt left gets an
// answer that nobody reads, and no earlier answer can be under a new token. Rank 0 has stopped
// answering before it joins, so it cannot give this id to a rank's next attempt.
#include "rendezvous.hpp"

#include "error.hpp"

#include <c10/util/hash.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <charconv>
#include <climits>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>

namespace rondo::pytorch {

namespace {

constexpr Seconds STORE_POLL_PERIOD{0.05};

std::string draw_token() {
    std::random_device random;
    return c10::str(std::hex, random(), '-', random(), '-', random(), '-', random());
}

class Rendezvous {
  public:
    Rendezvous(c10d::Store &store, const Group &group, Seconds timeout,
               const std::function<void()> &check_wanted)
        : store_(store), group_(group), timeout_(timeout), check_wanted_(check_wanted),
          prefix_("rondo/" + c10::sha1(c10::Join(",", group.members)).str()) {
    }

    void give(const rondo_unique_id &id) {
        const std::string answer(id.bytes, sizeof id.bytes);
        const std::string own_token = draw_token();
        std::map<int, std::string> answered; // the latest token of each rank that lacks the id
        for (int rank = 1; rank < group_.size(); rank++) {
            answered[rank] = "";
        }
        const auto has_id = [&](int rank, std::string &token) {
            if (!token.empty() && store_.check({key("taken", own_token + token)})) {
                return true;
            }
            if (store_.check({key("question", rank)})) {
                const std::string latest = store_.get_to_str(key("question", rank));
                if (latest != token) {
                    token = latest;
                    store_.set(key("answer", token), answer + own_token);
                }
            }
            return false;
        };
        const bool have_all_come = wait_until([&] {
            for (auto each = answered.begin(); each != answered.end();) {
                each = has_id(each->first, each->second) ? answered.erase(each) : std::next(each);
            }
            return answered.empty();
        });
        if (!have_all_come) {
            std::vector<int> missing;
            missing.reserve(answered.size());
            for (const auto &[rank, token] : answered) {
                missing.push_back(group_.members[rank]);
            }
            fail_for(missing);
        }
    }

    rondo_unique_id take() {
        const std::string token = draw_token();
        store_.set(key("question", group_.rank), token);
        if (!wait_until([&] { return store_.check({key("answer", token)}); })) {
            fail_for({group_.members[0]});
        }
        const std::string answer = store_.get_to_str(key("answer", token));
        rondo_unique_id id = {};
        const size_t length = answer.copy(id.bytes, sizeof id.bytes);
        store_.set(key("taken", answer.substr(length) + token), std::string("yes"));
        return id;
    }

  private:
    template <typename Name> std::string key(const char *kind, const Name &name) const {
        return c10::str(prefix_, '/', kind, '/', name);
    }

    bool wait_until(const std::function<bool()> &is_done) const {
        const auto look = [&] {
            check_wanted_();
            return is_done();
        };
        return poll(look, limit_of(timeout_), STORE_POLL_PERIOD);
    }

    [[noreturn]] void fail_for(const std::vector<int> &missing) const {
        fail(RONDO_ERROR_TIMEOUT, missing.size() == 1 ? "rank " : "ranks ",
             c10::Join(", ", missing), " of the job did not join group \"", group_.name,
             "\" within ", timeout_.count(), " s. All ranks must make their groups in one order");
    }

    c10d::Store &store_;
    const Group &group_;
    const Seconds timeout_;
    const std::function<void()> &check_wanted_;
    const std::string prefix_;
};

} // namespace

rondo_unique_id share_id(c10d::Store &store, const Group &group, Seconds timeout,
                         const std::function<void()> &check_wanted) {
    Rendezvous rendezvous(store, group, timeout, check_wanted);
    if (group.rank > 0) {
        return rendezvous.take();
    }
    rondo_unique_id id = {};
    if (group.size() > 1) {
        check(rondo_unique_id_create(&id));
        rendezvous.give(id);
    }
    return id;
}

OwnStore::OwnStore() {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    c10d::TCPStoreOptions options;
    options.port = 0;
    options.isServer = true;
    options.waitWorkers = false;
    const auto server = c10::make_intrusive<c10d::TCPStore>("localhost", options);
    server_ = server;
    handle_ = c10::str("rondo1:", host, ':', server->getPort(), ':', draw_token());
}

c10::intrusive_ptr<c10d::Store> OwnStore::connect(const std::string &handle, Seconds timeout) {
    char host[256];
    char port[8] = "";
    c10d::TCPStoreOptions options;
    if (std::sscanf(handle.c_str(), "rondo1:%255[^:]:%7[0-9]:", host, port) != 2 ||
        std::from_chars(std::begin(port), std::end(port), options.port).ec != std::errc()) {
        fail(RONDO_ERROR_ARGUMENT, "reconfigure: \"", handle, "\" is not a handle of Rondo's");
    }
    options.waitWorkers = false;
    options.timeout = std::chrono::duration_cast<std::chrono::milliseconds>(timeout);
    return c10::make_intrusive<c10d::TCPStore>(host, options);
}

} // namespace rondo::pytorch
