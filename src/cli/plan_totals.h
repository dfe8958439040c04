/* What `rondo plan` says about all ranks together. */
#ifndef RONDO_CLI_PLAN_TOTALS_H
#define RONDO_CLI_PLAN_TOTALS_H

#include "plan/print.h"

/* `summaries` has one for each rank. */
void print_totals(const struct plan_summary *summaries, const struct placement *placement);

#endif
