/* The log: one for the process, set up from the settings whenever a communicator is made. */
#ifndef RONDO_BASE_LOG_H
#define RONDO_BASE_LOG_H

enum log_level {
    LOG_ERROR, /* a communicator failed: always reaches stderr */
    LOG_WARN,  /* the default */
    LOG_INFO,
    LOG_TRACE
};

void log_write(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)
#define log_warn(...) log_write(LOG_WARN, __VA_ARGS__)
#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_trace(...) log_write(LOG_TRACE, __VA_ARGS__)

#endif
