#include "util/status.h"

#include "util/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char thread_text[STATUS_TEXT_BYTES];
static _Thread_local char copy_of_process_text[STATUS_TEXT_BYTES];
static char process_text[STATUS_TEXT_BYTES];
static pthread_mutex_t process_text_lock = PTHREAD_MUTEX_INITIALIZER;

/* The thread that held it is not in the child. */
static void renew_lock(void) {
    pthread_mutex_init(&process_text_lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, renew_lock);
}

void status_remember(const char *text) {
    if (text != thread_text) {
        snprintf(thread_text, sizeof thread_text, "%s", text);
    }
    pthread_mutex_lock(&process_text_lock);
    memcpy(process_text, thread_text, sizeof process_text);
    pthread_mutex_unlock(&process_text_lock);
}

void status_report(const char *format, ...) {
    char text[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    status_remember(text);
    log_warn("%s", text);
}

const char *rondo_last_error(void) {
    if (thread_text[0]) {
        return thread_text;
    }
    pthread_mutex_lock(&process_text_lock);
    memcpy(copy_of_process_text, process_text, sizeof copy_of_process_text);
    pthread_mutex_unlock(&process_text_lock);
    return copy_of_process_text;
}

const char *rondo_status_string(rondo_status status) {
    static const char *const strings[] = {
        [RONDO_OK] = "no error",
        [RONDO_IN_PROGRESS] = "in progress",
        [RONDO_ERROR_ARGUMENT] = "invalid argument or setting",
        [RONDO_ERROR_USAGE] = "invalid usage",
        [RONDO_ERROR_SYSTEM] = "system error",
        [RONDO_ERROR_CUDA] = "CUDA error",
        [RONDO_ERROR_MISMATCH] = "the ranks disagree",
        [RONDO_ERROR_PEER] = "a peer died, aborted or left",
        [RONDO_ERROR_TIMEOUT] = "timed out",
        [RONDO_ERROR_ABORTED] = "aborted",
        [RONDO_ERROR_INTERNAL] = "internal error",
        [RONDO_ERROR_CANCELED] = "canceled",
    };
    return (size_t)status < sizeof strings / sizeof *strings ? strings[status] : "unknown status";
}

#define QUOTED(text) #text
#define DOTTED(major, minor, patch) QUOTED(major) "." QUOTED(minor) "." QUOTED(patch)

const char *rondo_version(void) {
    return DOTTED(RONDO_VERSION_MAJOR, RONDO_VERSION_MINOR, RONDO_VERSION_PATCH);
}
