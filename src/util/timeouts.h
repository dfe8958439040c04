/*
 * Every time limit and period of the library, by the folder that uses it. Where one depends on
 * another, an assertion says so.
 */
#ifndef RONDO_UTIL_TIMEOUTS_H
#define RONDO_UTIL_TIMEOUTS_H

#include "util/clock.h"

/* ---- What users are promised ---- */

/* From a death on this host to the error of a rank that needs the dead one. */
#define DEATH_IS_REPORTED_WITHIN (100 * MILLISECOND)
/* From a mismatch, a deadlock or a death on any host, to the error on every rank. */
#define FAULT_IS_REPORTED_WITHIN SECOND

/* ---- Waiting: util ---- */

/* ---- Tracing: trace ---- */

/* ---- Connections: socket ---- */

/* ---- The peer table: peers ---- */

/* ---- Start-up: bootstrap ---- */

/* ---- Deaths and mismatches: monitor ---- */

/* ---- Stalls and deadlocks: monitor ---- */

/* ---- Links: transport ---- */

/* ---- GPUs: exec/gpu ---- */

/* ---- Queues, requests and the life cycle: progress, comm ---- */

/* ---- Keyed operations: keyed ---- */

#endif
