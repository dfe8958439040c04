/* NCCL's parameters are Rondo's settings. A handle is the address of a setting's name. */
#include "nccl/mapping.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char **keys;
static int key_count;

static void list_keys(void) {
    while (rondo_setting_name(key_count)) {
        key_count++;
    }
    keys = calloc((size_t)key_count + 1, sizeof *keys);
    for (int i = 0; keys && i < key_count; i++) {
        keys[i] = rondo_setting_name(i);
    }
}

ncclResult_t ncclParamGetAllParameterKeys(const char ***table, int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RETURN_IF_NULL(table);
    RETURN_IF_NULL(count);
    pthread_once(&once, list_keys);
    if (!keys) {
        return refuse(RONDO_ERROR_SYSTEM, "%s: out of memory", __func__);
    }
    *table = keys;
    *count = key_count;
    return ncclSuccess;
}
EXPORT_TWIN(ncclParamGetAllParameterKeys);

ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *key) {
    RETURN_IF_NULL(handle);
    RETURN_IF_NULL(key);
    const char *name;
    for (int i = 0; (name = rondo_setting_name(i)); i++) {
        if (strcmp(name, key) == 0) {
            *handle = (ncclParamHandle_t)name;
            return ncclSuccess;
        }
    }
    return refuse(RONDO_ERROR_ARGUMENT, "%s: %.64s is not a setting", __func__, key);
}
EXPORT_TWIN(ncclParamBind);

static ncclResult_t find_name(const char *function, ncclParamHandle_t handle, const char **name) {
    for (int i = 0; (*name = rondo_setting_name(i)); i++) {
        if (*name == (const char *)handle) {
            return ncclSuccess;
        }
    }
    return refuse(RONDO_ERROR_ARGUMENT, "%s: the handle is not from ncclParamBind", function);
}

/* ---- As integers ---- */

static ncclResult_t read_integer(const char *function, ncclParamHandle_t handle, int64_t least,
                                 int64_t most, int64_t *value) {
    const char *name;
    RETURN_IF_REFUSED(find_name(function, handle, &name));
    RETURN_IF_REFUSED(result_of(rondo_setting_integer(name, value)));
    if (*value < least || *value > most) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: %s is %lld, which does not fit", function, name,
                      (long long)*value);
    }
    return ncclSuccess;
}

#define DEFINE_GETTER(function, type, least, most)                                                 \
    ncclResult_t function(ncclParamHandle_t handle, __typeof__(type) *value) {                     \
        RETURN_IF_NULL(value);                                                                     \
        int64_t wide = 0;                                                                          \
        RETURN_IF_REFUSED(read_integer(__func__, handle, least, most, &wide));                     \
        *value = (type)wide;                                                                       \
        return ncclSuccess;                                                                        \
    }                                                                                              \
    EXPORT_TWIN(function)

DEFINE_GETTER(ncclParamGetI8, int8_t, INT8_MIN, INT8_MAX);
DEFINE_GETTER(ncclParamGetI16, int16_t, INT16_MIN, INT16_MAX);
DEFINE_GETTER(ncclParamGetI32, int32_t, INT32_MIN, INT32_MAX);
DEFINE_GETTER(ncclParamGetI64, int64_t, INT64_MIN, INT64_MAX);
DEFINE_GETTER(ncclParamGetU8, uint8_t, 0, UINT8_MAX);
DEFINE_GETTER(ncclParamGetU16, uint16_t, 0, UINT16_MAX);
DEFINE_GETTER(ncclParamGetU32, uint32_t, 0, UINT32_MAX);
DEFINE_GETTER(ncclParamGetU64, uint64_t, 0, INT64_MAX);

/* ---- As text. Each function has a buffer, which lasts until the thread calls it again. ---- */

ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value) {
    static _Thread_local char text[RONDO_SETTING_BYTES];
    RETURN_IF_NULL(value);
    const char *name;
    RETURN_IF_REFUSED(find_name(__func__, handle, &name));
    RETURN_IF_REFUSED(result_of(rondo_setting_text(name, text, sizeof text)));
    *value = text;
    return ncclSuccess;
}
EXPORT_TWIN(ncclParamGetStr);

ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *length) {
    static _Thread_local char text[RONDO_SETTING_BYTES];
    RETURN_IF_NULL(key);
    RETURN_IF_NULL(value);
    RETURN_IF_NULL(length);
    const rondo_status status = rondo_setting_text(key, text, sizeof text);
    *value = status == RONDO_OK ? text : NULL;
    *length = status == RONDO_OK ? (int)strlen(text) : 0;
    return result_of(status);
}
EXPORT_TWIN(ncclParamGetParameter);

ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int capacity, int *length) {
    RETURN_IF_NULL(value);
    RETURN_IF_NULL(length);
    *length = 0;
    const char *name;
    RETURN_IF_REFUSED(find_name(__func__, handle, &name));
    char bytes[RONDO_SETTING_BYTES];
    RETURN_IF_REFUSED(result_of(rondo_setting_text(name, bytes, sizeof bytes)));
    int needed = (int)strlen(bytes) + 1;
    int64_t wide;
    if (rondo_setting_is_integer(name) && rondo_setting_integer(name, &wide) == RONDO_OK &&
        wide == (int32_t)wide) {
        needed = sizeof(int32_t);
        memcpy(bytes, &(int32_t){(int32_t)wide}, sizeof(int32_t));
    }
    if (needed > capacity) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: %s needs %d bytes, but there are %d", __func__,
                      name, needed, capacity);
    }
    memcpy(value, bytes, (size_t)needed);
    *length = needed;
    return ncclSuccess;
}
EXPORT_TWIN(ncclParamGet);

void ncclParamDumpAll(void) {
    const char *name;
    char text[RONDO_SETTING_BYTES];
    for (int i = 0; (name = rondo_setting_name(i)); i++) {
        if (rondo_setting_text(name, text, sizeof text) == RONDO_OK) {
            printf("%s=%s\n", name, text);
        }
    }
    fflush(stdout);
}
EXPORT_TWIN(ncclParamDumpAll);
