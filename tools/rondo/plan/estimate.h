/* The cost model's time for a call on a described cluster of GPUs, beside the best possible one. */
#pragma once

#include "algo/algo.h"

/* For ranks with a GPU each. `links` need not be those by which the algorithm was chosen. */
void print_estimate(const struct algo_request *request, enum algorithm algorithm,
                    const struct algo_links *links);
