#include "trace/nvtx.h"

#include "trace/recorder.h"

#include <stdlib.h>

#ifdef HAVE_NVTX

#include <nvtx3/nvToolsExt.h>

static _Atomic(nvtxDomainHandle_t) domain;

bool nvtx_is_built_in(void) {
    return true;
}

void nvtx_look_for_profiler(void) {
    const char *tool = getenv("NVTX_INJECTION64_PATH");
    if (tool && *tool && !trace_has_sink(SINK_NVTX)) {
        domain = nvtxDomainCreateA("Rondo");
        atomic_fetch_or(&trace_sinks, SINK_NVTX);
    }
}

static nvtxEventAttributes_t describe(const char *name, uint64_t payload) {
    return (nvtxEventAttributes_t){.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
                                   .payload.ullValue = payload,
                                   .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                   .message.ascii = name};
}

void nvtx_push(const char *name, uint64_t payload) {
    const nvtxEventAttributes_t attributes = describe(name, payload);
    nvtxDomainRangePushEx(domain, &attributes);
}

void nvtx_pop(void) {
    nvtxDomainRangePop(domain);
}

uint64_t nvtx_start(const char *name, uint64_t payload) {
    const nvtxEventAttributes_t attributes = describe(name, payload);
    return nvtxDomainRangeStartEx(domain, &attributes);
}

void nvtx_end(uint64_t range) {
    nvtxDomainRangeEnd(domain, range);
}

#else

bool nvtx_is_built_in(void) {
    return false;
}

void nvtx_look_for_profiler(void) {
}

void nvtx_push(const char *name, uint64_t payload) {
    (void)name;
    (void)payload;
}

void nvtx_pop(void) {
}

uint64_t nvtx_start(const char *name, uint64_t payload) {
    nvtx_push(name, payload);
    return 0;
}

void nvtx_end(uint64_t range) {
    (void)range;
}

#endif
