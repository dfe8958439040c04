/*
 * Relay, which NCCL calls PXN: what a host has for a remote rank goes through the local rank on
 * that rank's rail, and crosses the network as one message.
 */
#include "algo/relay.h"

#include "algo/stores.h"

#include <stdlib.h>

/* Seats spread the work over the ranks that share a rail. */
int relay_for(const struct placement *placement, int host, int rank) {
    const int *seated = placement->seated + placement->host_starts[host];
    const int size = placement_host_size(placement, host);
    for (int i = 0; i < size; i++) {
        const int relay = seated[(placement->seats[rank] + i) % size];
        if (placement->rails[relay] == placement->rails[rank]) {
            return relay;
        }
    }
    return seated[placement->seats[rank] % size];
}

static struct range host_range(const struct placement *placement, int host) {
    return (struct range){placement->host_starts[host], placement_host_size(placement, host)};
}

/* One rank's view of an all-to-all. */
struct exchange {
    struct plan_builder *builder;
    const struct placement *placement;
    int host;
    int size;
    int index; /* among the host's members */
    const int *members;
    int *ranks;  /* the destinations, relay by relay */
    int *starts; /* of each member's destinations, and the end */
    int spare;   /* scratch for one message */
    int inbox;   /* scratch for one message from each member */
};

static int index_of_relay(const struct exchange *self, int destination) {
    const int relay = relay_for(self->placement, self->host, destination);
    return self->placement->positions[relay] - self->placement->host_starts[self->host];
}

/* Each host starts with the next one, so that they do not all send to one at once. */
static void sort_destinations(const struct exchange *self) {
    const struct placement *placement = self->placement;
    for (int rank = 0; rank < placement->rank_count; rank++) {
        self->starts[index_of_relay(self, rank)]++;
    }
    for (int i = 1; i <= self->size; i++) {
        self->starts[i] += self->starts[i - 1];
    }
    for (int i = placement->rank_count - 1; i >= 0; i--) {
        const int position = (placement->host_starts[self->host + 1] + i) % placement->rank_count;
        const int rank = placement->members[position];
        self->ranks[--self->starts[index_of_relay(self, rank)]] = rank;
    }
}

static struct range destinations_of(const struct exchange *self, int index) {
    return (struct range){self->starts[index], self->starts[index + 1] - self->starts[index]};
}

/* Where this rank keeps what the member `index` has for the destinations in `served`. */
static struct store inbox_of(const struct exchange *self, int index, struct range served) {
    const int start = self->inbox + index * self->builder->plan.message_chunks;
    return (struct store){PLACE_SCRATCH, FORM_INPUT, start - served.first};
}

/* Sends the whole host's data for one destination, or keeps it if that is this rank. */
static void forward(const struct exchange *self, struct range served, int chunk) {
    struct plan_builder *builder = self->builder;
    const int destination = self->ranks[chunk];
    const bool keeps = destination == builder->plan.shape.rank;
    if (self->size == 1 && !keeps) {
        const struct range range = {destination, 1};
        send_range(builder, input_store(0), range, FORM_INPUT, destination);
        return;
    }
    for (int i = 0; i < self->size; i++) {
        plan_add_step(builder, chunk, 1, FORM_INPUT);
        if (i == self->index) {
            plan_from_input(builder, destination);
        } else {
            from_store(builder, inbox_of(self, i, served), chunk);
        }
        if (keeps) {
            plan_to_output(builder, self->members[i]);
        } else {
            plan_to_scratch(builder, self->spare + i);
        }
    }
    if (!keeps) {
        const struct store bundle = {PLACE_SCRATCH, FORM_INPUT, self->spare};
        send_range(builder, bundle, (struct range){0, self->size}, FORM_INPUT, destination);
    }
}

/*
 * A member's last destination is itself, and what it keeps replaces input if the call is in place.
 * So the parts are counted from the end: all last parts come together, after every other read.
 */
static struct range part_before_end(const struct exchange *self, int index, int parts_left) {
    const struct range all = destinations_of(self, index);
    const int part = part_count(self->builder, all.count) - parts_left;
    return part < 0 ? (struct range){all.first, 0} : part_of(self->builder, all, part);
}

static void relay_part(const struct exchange *self, int parts_left) {
    struct plan_builder *builder = self->builder;
    for (int i = 1; i < self->size; i++) {
        const int index = (self->index + i) % self->size;
        const struct range range = part_before_end(self, index, parts_left);
        if (range.count > 0) {
            const struct store packed = pack_input(builder, self->ranks, range, self->spare);
            send_range(builder, packed, range, FORM_INPUT, self->members[index]);
        }
    }
    const struct range served = part_before_end(self, self->index, parts_left);
    for (int i = self->size - 1; i > 0; i--) {
        const int index = (self->index + i) % self->size;
        receive_range(builder, self->members[index], served, inbox_of(self, index, served));
    }
    for (int chunk = served.first; chunk < served.first + served.count; chunk++) {
        forward(self, served, chunk);
    }
}

static void all_to_all(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct placement *placement = shape->placement;
    const int host = placement->hosts[shape->rank];
    const struct range own = host_range(placement, host);
    plan_declare_chunks(builder, shape->rank_count, placement->largest_host);
    struct exchange self = {.builder = builder,
                            .placement = placement,
                            .host = host,
                            .size = own.count,
                            .index = placement->positions[shape->rank] - own.first,
                            .members = placement->members + own.first,
                            .ranks = plan_new_table(builder, shape->rank_count + own.count + 1)};
    if (!self.ranks) {
        return;
    }
    self.starts = self.ranks + shape->rank_count;
    self.spare = plan_reserve_scratch(builder, placement->largest_host);
    self.inbox = plan_reserve_scratch(builder, own.count * placement->largest_host);
    sort_destinations(&self);

    int longest = 0;
    for (int index = 0; index < own.count; index++) {
        longest = max_int(longest, destinations_of(&self, index).count);
    }
    for (int parts_left = part_count(builder, longest); parts_left > 0; parts_left--) {
        relay_part(&self, parts_left);
    }
    for (int i = placement->host_count - 1; i > 0; i--) {
        const int other = (host + i) % placement->host_count;
        receive_output(builder, relay_for(placement, other, shape->rank), placement->members,
                       host_range(placement, other), self.spare);
    }
    free(self.ranks);
}

static struct algo_load all_to_all_load(const struct algo_job *job) {
    const struct placement *placement = job->placement;
    const int size = placement->largest_host;
    const int others = placement->host_count - 1;
    const int remote = job->rank_count - placement->smallest_host;
    const int sends = (remote - 1) / placement->smallest_host + 1;
    const int parts = sends / size + 1;
    const int copies = 6; /* packed, sent, received, bundled, sent and received */
    return (struct algo_load){
        .hops = parts + 1,
        .links = size - 1 + max_int(sends, others),
        .messages = 2 * (size - 1) * parts + sends + others + job->rank_count,
        .message_chunks = size,
        .message_bytes = size * job->bytes,
        .moved_bytes = copies * job->rank_count * job->bytes,
        .busy_ranks = job->rank_count,
        .network = {.hops = 1,
                    .links = max_int(sends, others),
                    .messages = sends + others,
                    .senders = size,
                    .host_bytes = pairs_leaving_host(placement) * job->bytes},
    };
}

static struct algo_load load(const struct algo_job *job) {
    return job->kind == KIND_ALL_TO_ALL ? all_to_all_load(job) : relay_tree_load(job);
}

const struct algorithm_info algo_relay = {
    .build =
        {
            [KIND_GATHER] = relay_tree_build,
            [KIND_SCATTER] = relay_tree_build,
            [KIND_ALL_TO_ALL] = all_to_all,
        },
    .load = load,
    .needs_hosts = true,
};
