/*
 * Gives this library to a program that opens NCCL itself, under any of its file names.
 *
 * The C library finds dlopen's caller by the return address, and takes the RUNPATH, $ORIGIN and
 * namespace from it. So both wrappers must end in a jump, as cmake/nccl.cmake ensures.
 *
 * LD_AUDIT would need no wrapper. But under it a program cannot start with a library that has much
 * static TLS, as jemalloc and ThreadSanitizer do, and it is not asked about dlmopen of a path.
 */
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))
/* A wrapper with locals whose addresses escape could not end in a jump. */
#define NOT_INLINED __attribute__((noinline))

typedef void *dlopen_function(const char *file, int mode);
typedef void *dlmopen_function(Lmid_t nsid, const char *file, int mode);

/* auditwheel adds eight hexadecimal digits. Plugins have a word there, as in libnccl-net.so. */
static const char nccl_names[] =
    "libnccl?(-[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]).so?(.2|.2.*)";

static bool has_nccl_name(const char *path) {
    return fnmatch(nccl_names, basename(path), FNM_EXTMATCH) == 0;
}

static bool is_nccl(const char *file) {
    char target[PATH_MAX];
    return has_nccl_name(file) ||
           (strchr(file, '/') && realpath(file, target) && has_nccl_name(target));
}

NOT_INLINED static const char *redirected(const char *file) {
    Dl_info own;
    return file && is_nccl(file) && dladdr(nccl_names, &own) ? own.dli_fname : file;
}

NOT_INLINED static dlopen_function *next_dlopen(void) {
    return (dlopen_function *)dlsym(RTLD_NEXT, "dlopen");
}

NOT_INLINED static dlmopen_function *next_dlmopen(void) {
    return (dlmopen_function *)dlsym(RTLD_NEXT, "dlmopen");
}

EXPORTED void *dlopen(const char *file, int mode) {
    return next_dlopen()(redirected(file), mode);
}

EXPORTED void *dlmopen(Lmid_t nsid, const char *file, int mode) {
    return next_dlmopen()(nsid, redirected(file), mode);
}
