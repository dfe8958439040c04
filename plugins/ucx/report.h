/* Messages, through the logger of the program that loaded the plugin. */
#ifndef RONDO_UCX_REPORT_H
#define RONDO_UCX_REPORT_H

#include "transport/plugin/abi.h"

extern net_logger *host_logger;

#define report(level, ...)                                                                         \
    host_logger((level), NET_LOG_SUBSYSTEM, __FILE__, __LINE__, "NET/UCX: " __VA_ARGS__)

/* Warns, and gives `result`. */
#define refuse(result, ...) (report(NET_LOG_WARN, __VA_ARGS__), (result))

#endif
