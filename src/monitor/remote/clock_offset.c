/*
 * Each rank estimates rank 0's wall clock from its neighbours' estimates, and keeps the one with
 * the least error. A round trip adds half its time to the error.
 */
#include "monitor/remote/internal.h"
#include "util/timeouts.h"

#define UNKNOWN (1000 * SECOND)

enum {
    QUICK_ROUNDS = 8,
    DRIFT_DIVISOR = 20000 /* two clocks part by up to 50 millionths */
};

static int64_t error_now(const struct clock_offset *offset) {
    if (offset->is_exact) {
        return 0;
    }
    return offset->learnt_at == 0
               ? UNKNOWN
               : offset->error + (clock_now() - offset->learnt_at) / DRIFT_DIVISOR;
}

void clock_offset_ask(const struct overlay *overlay, struct control *control) {
    struct frame frame;
    frame_start(&frame, FRAME_CLOCK);
    frame.clock = (struct clock_frame){.asked_at = clock_wall_time(),
                                       .error = error_now(&overlay->clock_offset)};
    if (control->peer != CONTROL_TO_ROOT) {
        gossip_tell(control, &frame);
        control_flush(control);
    }
}

static void ask_all(const struct overlay *overlay) {
    FOR_EACH_CONTROL(control, &overlay->gossip) {
        clock_offset_ask(overlay, control);
    }
}

void clock_offset_tick(struct overlay *overlay) {
    struct clock_offset *offset = &overlay->clock_offset;
    const int64_t now = clock_now();
    if (!offset->is_exact && now >= offset->ask_at) {
        offset->rounds += offset->rounds < QUICK_ROUNDS;
        offset->ask_at =
            now + (offset->rounds < QUICK_ROUNDS ? GOSSIP_TICK / 2 : CLOCK_OFFSET_PERIOD);
        ask_all(overlay);
    }
}

/* A first estimate spreads at once: asking shows that we have one, and those without ask back. */
void clock_offset_hear(struct overlay *overlay, struct control *control,
                       const struct clock_frame *heard) {
    struct clock_offset *offset = &overlay->clock_offset;
    struct peer *entry = peers_own_entry(overlay->peers);
    const int64_t now = clock_wall_time();
    const int64_t own_error = error_now(offset);
    if (!heard->is_answer) {
        struct frame frame;
        frame_start(&frame, FRAME_CLOCK);
        frame.clock =
            (struct clock_frame){.is_answer = true,
                                 .asked_at = heard->asked_at,
                                 .answered_at = now + atomic_load(&entry->network.clock_offset),
                                 .error = own_error};
        gossip_tell(control, &frame);
        control_flush(control);
        if (own_error == UNKNOWN && heard->error < UNKNOWN) {
            clock_offset_ask(overlay, control);
        }
        return;
    }
    const int64_t half_trip = (now - heard->asked_at) / 2;
    if (half_trip >= 0 && heard->error + half_trip < own_error) {
        offset->error = heard->error + half_trip;
        offset->learnt_at = clock_now();
        atomic_store(&entry->network.clock_offset, heard->answered_at + half_trip - now);
        if (own_error == UNKNOWN) {
            ask_all(overlay);
        }
    }
}
