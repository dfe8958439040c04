#include "support/plugins.h"

#include "support/harness.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
/* GCC 12's leak checker misjudges the thread-local storage of loaded libraries, and crashes. */
__attribute__((visibility("default"))) const char *__asan_default_options(void);
const char *__asan_default_options(void) {
    return "intercept_tls_get_addr=0";
}

/* UCX keeps its pointers in pools that the leak checker does not scan. */
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void);
const char *__lsan_default_suppressions(void) {
    return "leak:libucs.so";
}
#endif

const char *in_build_folder(const char *path) {
    static char full[2 * PATH_MAX];
    char program[PATH_MAX];
    CHECK(realpath("/proc/self/exe", program));
    *strrchr(program, '/') = '\0';
    snprintf(full, sizeof full, "%s/../%s", program, path);
    return full;
}

void use_strict_plugin(int version) {
    char text[16];
    snprintf(text, sizeof text, "%d", version);
    setenv("NCCL_NET_PLUGIN", in_build_folder(STRICT_PLUGIN), 1);
    setenv("RONDO_NET_PLUGIN_VERSION", text, 1);
}

void use_gpudirect(int version) {
    use_strict_plugin(version);
    setenv("STRICT_NET_GPU", "only", 1);
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
}

void *in_strict_plugin(const char *name) {
    void *library = dlopen(in_build_folder(STRICT_PLUGIN), RTLD_NOW);
    void *export = library ? dlsym(library, name) : NULL;
    CHECK(export);
    return export;
}

struct nic_traffic strict_traffic(int device) {
    strict_traffic_function *function;
    *(void **)&function = in_strict_plugin("strict_net_traffic");
    return function(device);
}

void use_ucx_plugin(void) {
#ifdef __SANITIZE_THREAD__
    test_skip("UCX replaces functions that ThreadSanitizer must see");
#endif
    if (access(in_build_folder(UCX_PLUGIN), R_OK) != 0) {
        test_skip("built without UCX");
    }
    setenv("NCCL_NET", "IB", 1);
    setenv("NCCL_NET_PLUGIN", "none", 1);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    setenv("UCX_TLS", "tcp", 1);
}
