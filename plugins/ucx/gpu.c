#include "gpu.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <uct/api/uct.h>

/* ---- UCX's memory domains ---- */

static bool can_register(const uct_md_attr_t *attributes, ucs_memory_type_t type) {
#if UCT_API >= UCT_VERSION(1, 14)
    if (attributes->cap.flags & UCT_MD_FLAG_REG_DMABUF) {
        return true;
    }
#endif
    return attributes->cap.reg_mem_types & UCS_BIT(type);
}

static bool component_registers(uct_component_h component, const char *name,
                                ucs_memory_type_t type) {
    uct_md_config_t *config;
    if (uct_md_config_read(component, NULL, NULL, &config) != UCS_OK) {
        return false;
    }
    uct_md_h domain;
    const ucs_status_t status = uct_md_open(component, name, config, &domain);
    uct_config_release(config);
    if (status != UCS_OK) {
        return false;
    }
    uct_md_attr_t attributes;
    const bool registers =
        uct_md_query(domain, &attributes) == UCS_OK && can_register(&attributes, type);
    uct_md_close(domain);
    return registers;
}

static bool has_domain(uct_component_h component, const char *name) {
    uct_component_attr_t attributes = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    if (uct_component_query(component, &attributes) != UCS_OK) {
        return false;
    }
    attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attributes.md_resources =
        calloc(attributes.md_resource_count + 1, sizeof *attributes.md_resources);
    bool has = false;
    if (attributes.md_resources && uct_component_query(component, &attributes) == UCS_OK) {
        for (unsigned i = 0; i < attributes.md_resource_count; i++) {
            has |= strcmp(attributes.md_resources[i].md_name, name) == 0;
        }
    }
    free(attributes.md_resources);
    return has;
}

bool domain_registers(const char *name, ucs_memory_type_t type) {
    uct_component_h *components;
    unsigned count;
    if (uct_query_components(&components, &count) != UCS_OK) {
        return false;
    }
    bool registers = false;
    for (unsigned i = 0; i < count && !registers; i++) {
        registers =
            has_domain(components[i], name) && component_registers(components[i], name, type);
    }
    uct_release_component_list(components);
    return registers;
}

/* ---- The CUDA driver, which only the program loads ---- */

static void *find_in_driver(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

bool gpu_context_is_current(void) {
    int (*get_current)(void **context);
    *(void **)&get_current = find_in_driver("cuCtxGetCurrent");
    void *context = NULL;
    return get_current && get_current(&context) == 0 && context;
}

/* The driver does nothing here for a GPU that orders such writes by itself. */
bool gpu_flush_writes(void) {
    static void *_Atomic known;
    const int current_context = 0;
    const int to_owner = 100;
    if (!known) {
        known = find_in_driver("cuFlushGPUDirectRDMAWrites");
    }
    int (*flush)(int target, int scope);
    *(void **)&flush = known;
    return flush && flush(current_context, to_owner) == 0;
}
