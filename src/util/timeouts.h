/*
 * Every time limit and period of the library, by the folder that uses it. Where one depends on
 * another, an assertion says so. The defaults of those that users can set are in config/table.c.
 */
#pragma once

#include "util/clock.h"

/* ---- What users are promised ---- */

/* From a death on this host to the error of a rank that needs the dead one. */
#define DEATH_IS_REPORTED_WITHIN (100 * MILLISECOND)
/* From a mismatch, a deadlock or a death on any host, to the error on every rank. */
#define FAULT_IS_REPORTED_WITHIN SECOND
/* An abort or a revocation names the rank that is waited for, if the wait has lasted so long. */
#define ENDED_WAIT_IS_REPORTED_AFTER SECOND
/* Between two questions to the function of rondo_thread_set_interrupt. */
#define INTERRUPT_IS_SEEN_WITHIN (50 * MILLISECOND)

/* ---- Any wait: util ---- */

/* Between two looks at something that is due soon and rings no doorbell. */
#define POLL_PERIOD MILLISECOND
#define QUICK_POLL_PERIOD (50 * MICROSECOND)
/* A sleep on a doorbell needs a limit, even where nothing depends on it. */
#define LONG_SLEEP SECOND
#define ENDLESS_SLEEP (3600 * SECOND)
#define YIELD_FOR (500 * MICROSECOND)
#define SHORTEST_SLEEP (YIELD_FOR / 4)
/* A yield that lasts this long gave a whole time slice to a thread that is not waiting. */
#define COSTLY_YIELD (1 * MILLISECOND)
#define MOST_TIME_LOST (8 * MILLISECOND) /* in such yields, before a thread abstains from them */
#define ABSTAIN_FOR (100 * MILLISECOND)
/* The program may close some descriptors at any moment, so a connection tries for this long. */
#define DESCRIPTORS_AWAITED_FOR SECOND

/* ---- Tracing: trace ---- */

#define TRACE_WRITER_PERIOD (20 * MILLISECOND)
/* How long an error waits for the trace's files. */
#define TRACE_WRITE_ON_FAILURE_LIMIT (250 * MILLISECOND)
#define TRACE_LOCK_AT_EXIT_LIMIT (10 * SECOND)
/* How often kernels' stamps are read for a profiler plugin. */
#define PROFILER_POLL_PERIOD (2 * MILLISECOND)

/* ---- Connections: socket ---- */

#define DIAL_NEXT_ADDRESS_AFTER (50 * MILLISECOND)
/* The pause before an address is called again doubles from the first of these to the second. */
#define DIAL_SHORTEST_BACKOFF MILLISECOND
#define DIAL_LONGEST_BACKOFF (250 * MILLISECOND)
#define DIAL_CHECK_EVERY (250 * MILLISECOND)
#define DIAL_DISCOVER_EVERY (500 * MILLISECOND)
#define DIAL_UNBIND_AFTER (2500 * MILLISECOND) /* TCP has tried at least twice by then */
#define DIAL_WARN_AFTER (5 * SECOND)
/* How long a caller has to prove itself. One that was stopped for longer calls again. */
#define HANDSHAKE_TIMEOUT (10 * SECOND)
#define ACCEPT_RETRY_AFTER (100 * MILLISECOND) /* when descriptors or memory are short */

#define TCP_HEARTBEAT_PERIOD SECOND /* the kernel's keep-alives, which it counts in seconds */
#define TCP_HEARTBEAT_COMES_WITHIN (2500 * MILLISECOND)
#define TCP_CHECK_EVERY (200 * MILLISECOND)
/* Only the kernel's heartbeats pass on an idle socket. */
#define TCP_CHECK_IDLE_EVERY TCP_HEARTBEAT_PERIOD
#define TCP_STALLED_AFTER (500 * MILLISECOND)
/* A longer gap between checks means that this process or machine was stopped. */
#define TCP_LONGEST_COUNTED_GAP SECOND
#define TCP_SHORTEST_RETRY_PAUSE (200 * MILLISECOND)
#define TCP_LONGEST_OUTAGE (900 * SECOND) /* after about that long TCP itself gives up on data */

_Static_assert(2 * TCP_HEARTBEAT_PERIOD < TCP_HEARTBEAT_COMES_WITHIN, "one heartbeat may be lost");
_Static_assert(TCP_CHECK_IDLE_EVERY <= TCP_LONGEST_COUNTED_GAP, "idle time counts in full");

/* ---- Start-up: bootstrap, comm ---- */

/* How often start-up looks at its deadline. It bounds how long an abort goes unseen there. */
#define DEADLINE_TICK (10 * MILLISECOND)
#define SET_UP_POLL_PERIOD (200 * MICROSECOND) /* for another thread of the process */
/* The death of a rank that has yet to come rings no doorbell. */
#define ALL_GATHER_LONGEST_SLEEP (500 * MILLISECOND)
/* How long a client is safe from being dropped to make room for a newer one. */
#define CLIENT_STAYS_FOR (100 * MILLISECOND)
/* Ranks that start together on one host meet sooner than this, and never touch the network. */
#define CALL_ROOT_AFTER (2 * MILLISECOND)
#define HINT_AT_NETWORK_AFTER (200 * MILLISECOND)
/* Ranks that were passed the id come before NCCL_COMM_ID is tried, if they come promptly. */
#define TRY_COMM_ID_AFTER SECOND
#define WARN_OF_REUSE_AFTER (5 * SECOND) /* of NCCL_COMM_ID */
/* Time for the true rank to come, if a stranger has called, and for other hosts to hear of it. */
#define GIVE_UP_ON_OTHER_HOSTS_AFTER (5 * SECOND)
/* A failing rank's own error is delayed by these, while it tells the others. */
#define TIME_TO_TELL_ROOT (50 * MILLISECOND)
#define TIME_TO_TELL_OF_SHORTAGE (2 * SECOND)
/* How long the error of a failed start-up stays on offer to ranks that come later. */
#define RESPOND_IN_CALL_FOR (SECOND / 2)
#define RESPOND_IN_THREAD_FOR (10 * SECOND)
#define ROOT_OUTLIVES_FAILURE_FOR (10 * SECOND)

_Static_assert(ALL_GATHER_LONGEST_SLEEP < FAULT_IS_REPORTED_WITHIN,
               "start-up sees a death in time");

/* ---- Deaths, mismatches and stalls: monitor, peers ---- */

/* Between two looks at a rank that is awake. No two come closer: the GPU's checks rely on that. */
#define MONITOR_PERIOD (20 * MILLISECOND)
/* Between two looks at an idle rank. */
#define HEARTBEAT_PERIOD (60 * MILLISECOND)
/* A scan of a peer table serves all of the host's ranks for this long. */
#define SCAN_HOLDS_FOR (10 * MILLISECOND)
#define PEER_IS_SILENT_AFTER (250 * MILLISECOND)
/* How long the report of a mismatch waits for late ranks' calls. */
#define WAIT_FOR_LATE_CALLS (450 * MILLISECOND)
/* Most waits are over before these, and are spared the cost of looking for a deadlock. */
#define SURVEY_LINKS_AFTER (30 * MILLISECOND)
#define READ_EPOCHS_AFTER (100 * MILLISECOND)
/* How long ranks must have waited for each other before it is called a deadlock. */
#define STUCK_TOGETHER_FOR (550 * MILLISECOND)

#define MONITOR_NOTICES_WITHIN (HEARTBEAT_PERIOD + SCAN_HOLDS_FOR + MONITOR_PERIOD)
_Static_assert(MONITOR_NOTICES_WITHIN < DEATH_IS_REPORTED_WITHIN, "a death is seen in time");
_Static_assert(3 * HEARTBEAT_PERIOD < PEER_IS_SILENT_AFTER, "a late heartbeat is no silence");
_Static_assert(MONITOR_NOTICES_WITHIN + WAIT_FOR_LATE_CALLS < STUCK_TOGETHER_FOR,
               "a mismatch can look like a deadlock and says more, so it is reported first");
_Static_assert(STUCK_TOGETHER_FOR + TRACE_WRITE_ON_FAILURE_LIMIT < FAULT_IS_REPORTED_WITHIN,
               "a deadlock is reported in time, even while tracing");

/* ---- The overlay: monitor/remote, peers/remote ---- */

#define GOSSIP_TICK (40 * MILLISECOND)
/* An idle overlay only checks its connections' health. */
#define IDLE_OVERLAY_TICK TCP_CHECK_IDLE_EVERY
#define OVERLAY_STAYS_AWAKE_FOR (2 * TCP_CHECK_EVERY + GOSSIP_TICK)
/* While an all-gather passes through the root, a local root looks this often for parts to send. */
#define UPLINK_TICK MILLISECOND
#define QUERY_AFTER_WAITING_FOR (30 * MILLISECOND)
/* Every rank answers a query, so the more there are, the further apart the queries come. */
#define QUERY_PERIOD(rank_count) ((100 + 8 * (rank_count)) * MILLISECOND)
#define HISTORY_QUERY_LASTS (600 * MILLISECOND)
#define CLOCK_OFFSET_PERIOD SECOND
/* How long a remote rank's entry may stay locked before its writer counts as stopped. */
#define WRITER_IS_STOPPED_AFTER (20 * MILLISECOND)
/* How long the record of a stalled link holds. */
#define STALL_IS_CURRENT (1200 * MILLISECOND)
/* A peer that has just left refuses calls, so they count as failed only after this. */
#define CALLS_FAIL_AFTER (2 * SECOND)
/* Whatever reset a connection may reset each new one at once, and the peer's end lingers. */
#define PAUSE_BETWEEN_CALLS (400 * MILLISECOND)
#define ANSWER_HOLDS_FOR (2 * SECOND)
/* Start-up can do without a liveness connection, as where only the peer's calls get through. */
#define LIVENESS_IS_AWAITED_FOR SECOND

_Static_assert(WAIT_FOR_LATE_CALLS < HISTORY_QUERY_LASTS, "answers come while a report waits");
_Static_assert(TCP_CHECK_IDLE_EVERY < STALL_IS_CURRENT, "a stall is recorded again in time");
_Static_assert(FAULT_IS_REPORTED_WITHIN < CALLS_FAIL_AFTER, "news of a departure comes first");

/* ---- Links: transport ---- */

/* How long the news of a peer and its last bytes may take to catch up with each other. */
#define LAST_BYTES_GRACE (2 * SECOND)
/* A job that no helper thread has begun by then may be done by its owner. */
#define HELPER_COMES_WITHIN (10 * MICROSECOND)
/* How long a helper keeps a job whose socket is not ready, if no other job waits. */
#define HELPER_AWAITS_SOCKET_FOR (100 * MICROSECOND)
#define HELPER_STAYS_AWAKE_FOR (200 * MICROSECOND)
#define HELPER_IDLE_LIMIT (250 * MILLISECOND) /* then the thread ends */
#define HELPER_RETRY_AFTER (10 * SECOND)      /* if a thread could not be started */
#define GPU_FREE_RETRY_AFTER (20 * MILLISECOND)
/* The test of peer access takes microseconds once it runs, but may lose its turn on the GPU. */
#define PROBE_WRITE_LIMIT (2 * SECOND)
/* How long a capture waits for peers to map a buffer. Otherwise the graph stages its data. */
#define GPU_PEERS_MAP_WITHIN (1 * SECOND)
/* How long a free waits for them to unmap it. It comes back later if a peer is stopped. */
#define GPU_PEERS_UNMAP_WITHIN (1 * SECOND)
#define GPU_MAPPINGS_LONGEST_SLEEP (3600 * SECOND) /* every event wakes the thread */
#define CONNECT_RETRY_EVERY (10 * MILLISECOND)     /* of a plugin's connect or accept */
/* A plugin's call on the peer may have failed at once, and it waits only so long to hear why. */
#define CHECK_DESCRIPTORS_EVERY (200 * MILLISECOND)
/* A plugin's error is often the first sign of a peer's end, which the peer table tells better. */
#define PLUGIN_ERROR_GRACE (500 * MILLISECOND)
/* RDMA tells a receiver nothing when its sender has gone. */
#define PLUGIN_LAST_MESSAGES_GRACE (500 * MILLISECOND)
/* A plugin may have buffers of its own, and does not say when they are full. */
#define PLUGIN_BUFFERS_FILL_WITHIN (400 * MILLISECOND)
/* A sender says this often that a message has not been acknowledged. It also wakes the receiver. */
#define PLUGIN_REMIND_EVERY (500 * MILLISECOND)
#define PLUGIN_IDLE_AFTER (2 * PLUGIN_REMIND_EVERY)
#define PLUGIN_SHORTEST_POLL (50 * MICROSECOND)
#define PLUGIN_LONGEST_POLL (10 * MILLISECOND)
/* The least time that a leaving rank waits for its last messages to arrive. */
#define PLUGIN_SHORTEST_FLUSH (5 * SECOND)
/* A call that should not block, but has taken this long, holds up no others. */
#define PLUGIN_CALL_IS_BLOCKED_AFTER (1 * SECOND)
/* While they try a plugin, the ranks tell each other this often how far they are. */
#define PLUGIN_PROBE_ROUND (100 * MILLISECOND)
/* The least time that a step of that may take. A plugin's first connection is its slowest. */
#define PLUGIN_SHORTEST_PROBE (5 * SECOND)

_Static_assert(FAULT_IS_REPORTED_WITHIN < LAST_BYTES_GRACE, "a death is not blamed on the link");
_Static_assert(CHECK_DESCRIPTORS_EVERY < PLUGIN_ERROR_GRACE, "the peer hears why its call failed");

/* ---- GPUs: exec/gpu ---- */

/* How long a failed operation holds its stream before the CUDA context is failed. */
#define HOLD_STREAMS (2 * SECOND)
/* PyTorch's watchdog takes a minute to act on an error, and XLA asks every 30 s. */
#define HOLD_STREAMS_IF_ASKED (90 * SECOND)
#define HELD_STREAMS_REMINDER (60 * SECOND)
/* How long an abort waits for a peer's kernel that has claimed this rank's buffers. */
#define TIME_FOR_CLAIMS (10 * SECOND)
/* A dead rank's kernel may run on for a moment, but may also never clear its claim. */
#define TIME_FOR_CLAIMS_OF_THE_DEAD (100 * MILLISECOND)
/* How long a call gives the other ranks of its context to launch their kernels. */
#define SIBLINGS_COURTESY (20 * MILLISECOND)
#define SIBLINGS_COURTESY_WITH_GRAPHS (1 * SECOND) /* whose first launch is slow */
/* After this, a kernel that waits for them pauses. Each pause is twice as long as the last. */
#define SIBLINGS_ARE_PROMPT (200 * MICROSECOND)
#define FIRST_PAUSE (SIBLINGS_COURTESY / 15 + 1)
#define PAUSES_END_AFTER (5 * SECOND) /* since the monitor sees only a kernel that waits */
#define GPU_CLOCK_GOOD_ENOUGH (20 * MICROSECOND)
#define GPU_CLOCK_CALIBRATION_LIMIT (10 * MILLISECOND)

/* ---- Calls, requests and the proxy: progress ---- */

/* Before this, a wait looks only at the rank that blocks it. */
#define LONG_WAIT (1 * MILLISECOND)
/* Peers ring the doorbell, but a ring can be missed, and time limits ring none. */
#define SLEEP_WITH_DOORBELL INTERRUPT_IS_SEEN_WITHIN
/* A thread that drives several communicators cannot sleep on all their doorbells. */
#define SLEEP_WITHOUT_DOORBELL (2 * MILLISECOND)
/* How often a call that waits behind a request asks whether its thread is interrupted. */
#define INTERRUPT_CHECK_PERIOD (20 * MILLISECOND)
/* A small request that nobody waits for is this late at most. */
#define PROXY_DOZE (500 * MICROSECOND)
/* An idle thread ends after this. Starting the next costs its submitter well under a thousandth. */
#define PROXY_IDLE_LIMIT (250 * MILLISECOND)
/* Each new thread would get a track of its own in the trace. */
#define IDLE_LIMIT_WHILE_TRACING (60 * SECOND)
/* A kernel cannot wake a thread, so the proxy looks for its messages this often. */
#define PROXY_POLL (50 * MICROSECOND)
/* It looks more seldom once nothing has come for a while, as when a graph is never replayed. */
#define PROXY_SLOW_POLL (1 * MILLISECOND)
#define PROXY_POLLS_SLOWLY_AFTER (1 * SECOND)
/* Every rank needs a late one's sends anyway, so only a program that waits in a circle loses this.
 */
#define RELAY_AWAITS_A_GROUP_FOR (1 * SECOND)

/* When no kernel has landed an incoming put for this long, further ones are kept in memory. */
#define PUTS_SPILL_AFTER (20 * MILLISECOND)

_Static_assert(INTERRUPT_CHECK_PERIOD <= SLEEP_WITH_DOORBELL, "an interrupt is seen in time");

/* ---- Keyed operations: keyed ---- */

/* Submissions come in bursts, and a sleeping thread would cost each of them a system call. */
#define KEYED_STAYS_AWAKE_FOR (200 * MICROSECOND)
/* An idle thread ends after this. It is also how long a peer may wait for it to join a round. */
#define KEYED_IDLE_LIMIT (100 * MILLISECOND)
/* While keys wait for this rank, it joins a round this often to hear of stalls and failures. */
#define SLOW_ROUND_PERIOD (250 * MILLISECOND)
#define LONGEST_ROUND_PAUSE (10 * MILLISECOND)
#define LONGEST_SET_UP_PAUSE (50 * MILLISECOND)
/* How long a closing rank stays in a round. */
#define LAST_ROUND_LIMIT (500 * MILLISECOND)
#define TIME_TO_HEAR_OF_A_LOSS (250 * MILLISECOND)
#define KEY_REVIEW_PERIOD (50 * MILLISECOND)
/* A review visits every use, so with very many the period grows. A visit takes far less. */
#define KEY_REVIEW_PERIOD_PER_USE MICROSECOND
#define KEYED_GPU_LONGEST_SLEEP (500 * MICROSECOND)
/* The stream may be stuck behind one of the user's, which an abort must not wait for. */
#define KEYED_GPU_DRAIN_LIMIT (1 * SECOND)

_Static_assert(SLOW_ROUND_PERIOD < LAST_ROUND_LIMIT, "the others join a closing rank's last round");
_Static_assert(DEATH_IS_REPORTED_WITHIN < TIME_TO_HEAR_OF_A_LOSS, "a lost rank is named");
