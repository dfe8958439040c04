/* The kernels. Profilers count them as communication because of how their names begin. */
#include "exec/gpu/kernels/one_sided.cuh"
#include "exec/gpu/kernels/probe.cuh"
#include "exec/gpu/kernels/run.cuh"

#define KERNEL(name)                                                                               \
    extern "C" __global__ void __launch_bounds__(GPU_BLOCK_THREADS, 1) ncclDevKernel_Rondo_##name

KERNEL(run)(ARGUMENT(gpu_launch) launch) {
    Run{{launch, launch.channel_of_block[blockIdx.x]}}.run();
}

KERNEL(put)(ARGUMENT(gpu_put_job) job) {
    Put{{job.own}, job}.run();
}

KERNEL(wait)(ARGUMENT(gpu_wait_job) job) {
    Wait{{job.own}, job}.run();
}

KERNEL(land)(ARGUMENT(gpu_one_sided_rank) own) {
    OneSidedRank{own}.land();
}

KERNEL(upload)(ARGUMENT(gpu_upload) upload) {
    copy_words(reinterpret_cast<void *>(upload.to), upload.data, upload.bytes, threadIdx.x,
               blockDim.x);
}

KERNEL(stamp)(ARGUMENT(stamp_job) job) {
    if (!job.counter) {
        store_shared(at_address<stamp_log>(job.log).clock_reading, gpu_time());
        return;
    }
    append_stamp(job.log, job.counter, job.stamp);
}
