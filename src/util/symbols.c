#include "util/symbols.h"

#include <dlfcn.h>
#include <string.h>

const char *symbols_bind(void *library, const struct symbol *symbols, size_t count,
                         void *functions) {
    const char *missing = NULL;
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function) {
            missing = symbols[i].name;
        }
        memcpy((char *)functions + symbols[i].offset, &function, sizeof function);
    }
    return missing;
}
