#include "communicator.hpp"

#include "error.hpp"

#include <cstdlib>

namespace rondo::pytorch {

namespace {

constexpr Seconds PYTORCH_DEFAULT_TIMEOUT = std::chrono::minutes(30);
constexpr Seconds SET_UP_POLL_PERIOD{0.005};

// The set-up does not block, so that Ctrl-C or an abort can end the wait for it.
rondo_comm_config config_for(const Group &group) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = group.name.c_str();
    config.nonblocking = 1;
    config.job_ranks = group.is_whole_job ? nullptr : group.members.data();
    return config;
}

} // namespace

Communicator::Communicator(const rondo_unique_id &id, const Group &group, int device) {
    const rondo_comm_config config = config_for(group);
    check(rondo_comm_create(&handle_, &id, group.rank, group.size(), device, &config));
}

Communicator::Communicator(Communicator &parent, const std::vector<int> &excluded, bool revokes,
                           const Group &group) {
    if (revokes) {
        parent.is_revoked_ = true;
        rondo_comm_revoke(parent.handle_); // which makes a waiting thread give up its turn
    }
    const auto turn = parent.take_turn();
    const rondo_comm_config config = config_for(group);
    check(rondo_comm_shrink(parent.handle_, excluded.data(), static_cast<int>(excluded.size()), 0,
                            &handle_, &config));
}

Communicator::~Communicator() {
    abort();
}

void Communicator::await_set_up(Seconds timeout, const std::function<void()> &check_wanted) {
    const auto is_ready = [&] {
        check_wanted();
        return check(rondo_comm_error(handle_));
    };
    if (!poll(is_ready, limit_of(timeout), SET_UP_POLL_PERIOD)) {
        fail(RONDO_ERROR_TIMEOUT, "not all ranks joined within ", timeout.count(), " s");
    }
    if (timeout == PYTORCH_DEFAULT_TIMEOUT && std::getenv("RONDO_TIMEOUT")) {
        double seconds = 0;
        check(rondo_comm_timeout(handle_, &seconds));
        timeout_ = Seconds(seconds);
    } else {
        set_timeout(timeout);
    }
}

// The thread whose turn it is may need the GIL.
std::unique_lock<std::mutex> Communicator::take_turn() {
    std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) {
        const WithoutGil released;
        turn.lock();
    }
    return turn;
}

rondo_status Communicator::make(const Call &call, rondo_op op, rondo_stream stream, int *source) {
    const void *input = call.input;
    void *output = call.output;
    switch (call.kind) {
    case Kind::ALL_REDUCE:
        return rondo_all_reduce(handle_, input, output, call.count, call.type, op, stream);
    case Kind::REDUCE_SCATTER:
        return rondo_reduce_scatter(handle_, input, output, call.count, call.type, op, stream);
    case Kind::REDUCE:
        return rondo_reduce(handle_, input, output, call.count, call.type, op, call.peer, stream);
    case Kind::ALL_GATHER:
        return rondo_all_gather(handle_, input, output, call.count, call.type, stream);
    case Kind::BROADCAST:
        return rondo_broadcast(handle_, input, output, call.count, call.type, call.peer, stream);
    case Kind::GATHER:
        return rondo_gather(handle_, input, output, call.count, call.type, call.peer, stream);
    case Kind::SCATTER:
        return rondo_scatter(handle_, input, output, call.count, call.type, call.peer, stream);
    case Kind::BARRIER:
        return rondo_barrier(handle_, stream);
    case Kind::SEND:
        return call.tag
                   ? rondo_send_tagged(handle_, input, call.count, call.type, call.peer, *call.tag)
                   : rondo_send(handle_, input, call.count, call.type, call.peer, stream);
    case Kind::RECV:
        return call.tag ? rondo_recv_tagged(handle_, output, call.count, call.type, call.peer,
                                            *call.tag, source)
                        : rondo_recv(handle_, output, call.count, call.type, call.peer, stream);
    }
    return rondo_report_error(RONDO_ERROR_INTERNAL, "a call is of no known kind");
}

rondo_status Communicator::make(const Call &call, rondo_stream stream, int *source) {
    if (!call.factor) {
        return make(call, call.op, stream, source);
    }
    rondo_op op;
    rondo_status status =
        rondo_op_create_premul_sum(handle_, &op, call.factor->data(), call.type, false);
    if (status != RONDO_OK) {
        return rondo_report_error(status, std::string(rondo_last_error()).c_str());
    }
    status = make(call, op, stream, source);
    rondo_op_destroy(handle_, op);
    return status;
}

// Here and in `start`, the end of a group gives the first error of its calls.
void Communicator::run(c10::ArrayRef<Call> calls, rondo_stream stream) {
    const auto turn = take_turn();
    const CtrlC ctrl_c;
    rondo_status status;
    if (calls.size() == 1) {
        status = make(calls[0], stream, nullptr);
    } else {
        check(rondo_group_start());
        for (const Call &call : calls) {
            make(call, stream, nullptr);
        }
        status = rondo_group_end();
    }
    ctrl_c.throw_if_pressed();
    check(status);
}

Request Communicator::start(c10::ArrayRef<Call> calls, int *source) {
    const auto turn = take_turn();
    check(rondo_group_start());
    for (const Call &call : calls) {
        make(call, nullptr, source);
    }
    rondo_request *request = nullptr;
    check(rondo_group_end_async(&request));
    return {request, rondo_request_free};
}

void Communicator::mark_stream(rondo_stream stream, const char *name) {
    const auto turn = take_turn();
    check(name ? rondo_trace_stream_range_begin(handle_, name, stream)
               : rondo_trace_stream_range_end(handle_, stream));
}

void Communicator::check_error() const {
    if (!has_closed_cleanly_) {
        check(rondo_comm_error(handle_));
    }
}

void Communicator::set_timeout(Seconds timeout) {
    const auto turn = take_turn();
    check(rondo_comm_set_timeout(handle_, timeout.count()));
    timeout_ = timeout;
}

void Communicator::close() {
    const WithoutGil released;
    const auto turn = take_turn();
    const CtrlC ctrl_c;
    // Unlike a destroy, this wait can be ended by an abort.
    if (!is_revoked_ && rondo_comm_finalize(handle_) <= RONDO_IN_PROGRESS) {
        rondo_status status;
        poll([&] { return (status = rondo_comm_error(handle_)) != RONDO_IN_PROGRESS; }, FOREVER,
             SET_UP_POLL_PERIOD);
        has_closed_cleanly_ = status == RONDO_OK;
    }
    rondo_comm_destroy(handle_);
    ctrl_c.throw_if_pressed();
}

void Communicator::abort() {
    const WithoutGil released;
    rondo_comm_abort(handle_);
}

} // namespace rondo::pytorch
