#include "exec/host/fan_out.h"

static bool fans_out(const struct plan *plan, const struct plan_step *step) {
    int link_count = 0;
    for (int i = 0; i < step->destination_count; i++) {
        link_count += plan_destinations(plan, step)[i].place == PLACE_LINK;
    }
    return step->source_count == 1 && link_count > 1;
}

bool fan_out_is_in(const struct plan *plan) {
    for (int i = 0; i < plan->step_count; i++) {
        if (fans_out(plan, &plan->steps[i])) {
            return true;
        }
    }
    return false;
}

bool fan_out_try(const struct host_run *run, struct move *move) {
    struct tray *tray =
        fans_out(run->schedule->plan, move->step) ? trays_take(&run->executor->links.trays) : NULL;
    if (!tray) {
        return false;
    }
    for (int i = 0; i < move->step->destination_count; i++) {
        if (move->destinations[i].place == PLACE_LINK) {
            tray_add_reader(tray, &run->schedule->links[move->destinations[i].peer]);
        }
    }
    move->tray = tray->data;
    return true;
}
