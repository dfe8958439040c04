/* What `rondo plan` says about all ranks together. */
#ifndef RONDO_PLAN_TOTALS_H
#define RONDO_PLAN_TOTALS_H

#include "plan/print.h"

/* `summaries` has one for each rank. */
void print_totals(const struct plan_summary *summaries, const struct placement *placement);

#endif
