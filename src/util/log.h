/*
 * The log: one for the process, set up from the settings whenever a communicator is made. It has
 * two outputs: stderr at RONDO_LOG's level, and stdout or NCCL_DEBUG_FILE at NCCL_DEBUG's.
 */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>

enum log_level {
    LOG_OFF = -1, /* for NCCL_DEBUG only */
    LOG_ERROR,    /* a communicator failed: always reaches stderr */
    LOG_WARN,     /* the default */
    LOG_INFO,
    LOG_TRACE
};

struct log_config {
    enum log_level level;
    enum log_level nccl_level;
    char nccl_file[PATH_MAX]; /* %h is the host and %p the process id; empty for stdout */
};

/* Also writes the banner, the first time in this process that the levels ask for it. */
void log_configure(const struct log_config *config);

/* The higher of the two levels. Read it through log_enabled. */
extern atomic_int log_threshold;

static inline bool log_enabled(enum log_level level) {
    return (int)level <= atomic_load_explicit(&log_threshold, memory_order_relaxed);
}

bool log_reaches_stderr(enum log_level level);

/* Takes no lock, and keeps errno. */
void log_write(enum log_level level, bool only_if_new, const char *format, ...)
    __attribute__((format(printf, 3, 4), cold));

/* The arguments are evaluated only if the level is on. log_once writes no text a second time. */
#define log_once(level, ...) (log_enabled(level) ? log_write(level, true, __VA_ARGS__) : (void)0)
#define log_at(level, ...) (log_enabled(level) ? log_write(level, false, __VA_ARGS__) : (void)0)
#define log_error(...) log_write(LOG_ERROR, false, __VA_ARGS__)
#define log_warn(...) log_at(LOG_WARN, __VA_ARGS__)
#define log_info(...) log_at(LOG_INFO, __VA_ARGS__)
#define log_trace(...) log_at(LOG_TRACE, __VA_ARGS__)
