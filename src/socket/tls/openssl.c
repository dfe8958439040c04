#include "socket/tls/openssl.h"

#include "util/system.h"
#include "util/text.h"
#include "util/util.h"

#include <dlfcn.h>

#define SYMBOL_ROW(result, name, ...) {#name, offsetof(struct openssl, name)},

struct openssl openssl;

static struct text problem;

static void *open_library(void) {
    void *library = dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL);
    if (library) {
        return library;
    }
    struct text failure = {0};
    text_add(&failure, "neither OpenSSL 3 nor 4 can be loaded: %s", dlerror());
    library = dlopen("libssl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        problem = failure;
    }
    return library;
}

static void load(void) {
    static const struct symbol symbols[] = {FOR_EACH_OPENSSL_FUNCTION(SYMBOL_ROW)};
    void *library = open_library();
    if (!library) {
        return;
    }
    const char *missing = symbols_bind(library, symbols, COUNT_OF(symbols), &openssl);
    if (missing) {
        text_add(&problem, "OpenSSL's library lacks %s", missing);
    } else if (!openssl.OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL)) {
        text_add(&problem, "OpenSSL did not start");
    }
}

const char *openssl_problem(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return problem.length > 0 ? problem.string : NULL;
}
