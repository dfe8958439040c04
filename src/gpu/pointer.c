#include "gpu/pointer.h"

#include "util/util.h"

cu_result pointer_examine(cu_address pointer, struct pointer_facts *facts) {
    static const int attributes[] = {CU_POINTER_MEMORY_TYPE,    CU_POINTER_IS_MANAGED,
                                     CU_POINTER_IS_IPC_CAPABLE, CU_POINTER_DEVICE_ORDINAL,
                                     CU_POINTER_DEVICE_POINTER, CU_POINTER_RANGE_START,
                                     CU_POINTER_RANGE_SIZE};
    unsigned type = 0;
    unsigned is_managed = 0;
    unsigned is_ipc_capable = 0;
    *facts = (struct pointer_facts){0};
    void *values[] = {&type,
                      &is_managed,
                      &is_ipc_capable,
                      &facts->ordinal,
                      &facts->address,
                      &facts->allocation_start,
                      &facts->allocation_bytes};
    const cu_result result =
        cuda.pointer_attributes(COUNT_OF(attributes), attributes, values, pointer);
    facts->is_known = type != 0;
    facts->is_on_one_gpu = type == CU_MEMORY_DEVICE && !is_managed;
    facts->is_plain = facts->is_on_one_gpu && is_ipc_capable;
    if (type != CU_MEMORY_HOST || !facts->address) {
        facts->address = pointer;
    }
    return result;
}
