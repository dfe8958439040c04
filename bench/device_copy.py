"""Prints the name of GPU 0, and how fast the driver copies its memory, as JSON for bench/gpu.py."""

import ctypes
import json
import statistics
import time

BYTES = 1 << 30
PASSES = 5
COPIES_IN_A_PASS = 20


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if error := getattr(driver, name)(*arguments):
            raise SystemExit(f"{name} failed with CUDA error {error}")

    context, name = ctypes.c_void_p(), ctypes.create_string_buffer(256)
    source, destination, size = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_size_t(BYTES)
    call("cuInit", 0)
    call("cuDeviceGetName", name, len(name), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(source), size)
    call("cuMemAlloc_v2", ctypes.byref(destination), size)
    call("cuMemsetD32_v2", source, 0x12345678, ctypes.c_size_t(BYTES // 4))

    def seconds_for_a_copy() -> float:
        call("cuCtxSynchronize")
        began = time.perf_counter()
        for _ in range(COPIES_IN_A_PASS):
            call("cuMemcpyDtoDAsync_v2", destination, source, size, None)
        call("cuCtxSynchronize")
        return (time.perf_counter() - began) / COPIES_IN_A_PASS

    seconds = statistics.median(seconds_for_a_copy() for _ in range(PASSES))
    print(json.dumps({"gpu": name.value.decode(), "read_and_written_gbps": 2e-9 * BYTES / seconds}))


if __name__ == "__main__":
    main()
