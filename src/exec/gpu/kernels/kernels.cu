/* The kernels. Profilers count them as communication because of how their names begin. */
#include "exec/gpu/kernels/ferry_protocol.h"
#include "exec/gpu/kernels/meeting.cuh"
#include "exec/gpu/kernels/stamp_protocol.h"
#include "exec/gpu/kernels/trays.cuh"

enum Decision : uint64_t {
    UNDECIDED,
    NO_WORK,
    WORK
};

__device__ static size_t divide_up(size_t value, size_t divisor) {
    return (value + divisor - 1) / divisor;
}

/* About one slice for each block, within limits. */
__device__ static size_t slice_bytes_for(size_t piece_bytes, size_t piece_count) {
    const size_t slices_per_piece = max(gridDim.x / piece_count, size_t(1));
    const size_t units = divide_up(divide_up(piece_bytes, slices_per_piece), GPU_SMALLEST_SLICE);
    return min(max(units, size_t(1)) * GPU_SMALLEST_SLICE, size_t(GPU_LARGEST_SLICE));
}

/* Block. */
__device__ static void copy_agenda(gpu_agenda &to, const gpu_agenda &from, int member_count) {
    const unsigned words = (offsetof(gpu_agenda, members) + member_count * sizeof(gpu_member)) / 8;
    for (unsigned i = threadIdx.x; i < words; i += GPU_BLOCK_THREADS) {
        store_shared(reinterpret_cast<uint64_t *>(&to)[i],
                     load_shared(reinterpret_cast<const uint64_t *>(&from)[i]));
    }
    __syncthreads();
}

/*
 * The first block to start attends the meeting, while the others wait for its decision. It is
 * running, so they cannot starve it. It writes the desk, fences and stores the decision; they load
 * the decision with acquire, and read the desk.
 */
template <bool may_send> __device__ static bool decide(const Meeting &meeting, Slice &slice) {
    gpu_desk &desk = meeting.desk();
    const bool is_alone = gridDim.x == 1;
    const uint32_t meetings_so_far = load_shared(desk.meetings);
    if (is_alone || __syncthreads_or(threadIdx.x == 0 && atomicAdd(&desk.started_blocks, 1) == 0)) {
        const bool works = meeting.attend<may_send>(slice, meetings_so_far);
        if (works && !is_alone) {
            copy_agenda(desk.agenda, meeting.agenda, meeting.job.member_count);
        }
        if (threadIdx.x == 0 && !is_alone) {
            __threadfence();
            store_shared(desk.decision, works ? WORK : NO_WORK);
        }
        return works;
    }
    uint64_t decision = UNDECIDED;
    while (threadIdx.x == 0 && (decision = load_acquire(desk.decision)) == UNDECIDED) {
        __nanosleep(20);
    }
    const bool works = __syncthreads_or(decision == WORK);
    if (works) {
        copy_agenda(meeting.agenda, desk.agenda, meeting.job.member_count);
    }
    return works;
}

/*
 * True in the first warp of the last block to get here, which also leaves the desk ready for the
 * next kernel. The caller fences before it tells anyone of the blocks' work.
 */
__device__ static bool finish(gpu_desk &desk) {
    __syncthreads();
    if (gridDim.x == 1 || threadIdx.x >= warp_threads) {
        return threadIdx.x < warp_threads;
    }
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(&desk.finished_blocks, 1) == gridDim.x - 1;
        if (is_last) {
            desk.started_blocks = 0;
            desk.finished_blocks = 0;
            desk.decision = UNDECIDED;
        }
    }
    return __any_sync(whole_warp, is_last);
}

/* Points the slice at `offset` bytes into the step's piece. */
__device__ static void aim(Slice &slice, const gpu_step &step, const gpu_member *members,
                           size_t offset, bool is_copy) {
    const gpu_member &first = members[step.first_source];
    const uint64_t first_address = first.input + step.source_chunk * first.input_stride + offset;
    const int i = threadIdx.x;
    unsigned differing_bits = 0;
    __syncthreads();
    if (i == 0) {
        slice.source_count = step.source_count;
        slice.destination_count = step.destination_count;
        slice.misalignment = 0;
    }
    if (i < step.source_count) {
        const gpu_member &member = members[step.first_source + i];
        const uint64_t address = member.input + step.source_chunk * member.input_stride + offset;
        slice.sources[i] = reinterpret_cast<const char *>(address);
        slice.scalars[i] = member.scalar;
        differing_bits |= address ^ first_address;
    }
    if (i < step.destination_count) {
        const gpu_member &member = members[step.first_destination + i];
        const uint64_t address =
            member.output + step.destination_chunk * member.output_stride + offset;
        const bool in_place = is_copy && address == first_address;
        slice.destinations[i] = in_place ? nullptr : reinterpret_cast<char *>(address);
        differing_bits |= address ^ first_address;
    }
    if (__syncthreads_or(differing_bits % 16)) {
        atomicOr(&slice.misalignment, differing_bits % 16);
        __syncthreads();
    }
}

__device__ static gpu_step step_of(const Meeting &meeting, int member, unsigned index) {
    const gpu_job &job = meeting.job;
    if (member == job.member) {
        return meeting.steps[index];
    }
    return load_struct(Venue{job, meeting.agenda.meeting}.seat(member).steps[index]);
}

/* The blocks take each step's slices in turn. Dividing would cost a small call too much. */
template <class Worker> __device__ static void run_steps(const Meeting &meeting, Slice &slice) {
    const gpu_job &job = meeting.job;
    const gpu_agenda &agenda = meeting.agenda;
    const tiling &cut = job.tiling;
    const size_t stride = size_t(gridDim.x) * job.slice_bytes;
    unsigned turn = blockIdx.x;
    for (uint64_t duties = agenda.duties; duties; duties &= duties - 1) {
        const int member = __ffsll(duties) - 1;
        for (unsigned index = 0; index < agenda.members[member].step_count; index++) {
            size_t offset = size_t(turn) * job.slice_bytes;
            turn += (turn < job.blocks_per_step ? gridDim.x : 0) - job.blocks_per_step;
            if (offset >= cut.tile_length * job.element_bytes) {
                continue;
            }
            const gpu_step step = step_of(meeting, member, index);
            const size_t bytes =
                tiling_piece_length(&cut, step.chunk, job.tile) * job.element_bytes;
            for (; offset < bytes; offset += stride) {
                aim(slice, step, agenda.members, offset, job.op == OP_COPY);
                Worker::run(slice, min(size_t(job.slice_bytes), bytes - offset), job);
            }
        }
    }
}

template <class Worker>
__device__ static void meet_and_work(const gpu_job &job, const gpu_step *steps) {
    __shared__ Slice slice;
    __shared__ gpu_agenda agenda;
    const Meeting meeting{job, steps, agenda};

    const bool works = decide<std::is_same_v<Worker, Copier>>(meeting, slice);
    if (works && !job.is_muster) {
        run_steps<Worker>(meeting, slice);
    }
    if (!finish(meeting.desk())) {
        return;
    }
    if (!works) {
        meeting.set_claim(false);
    }
    const bool is_gate_open = works && meeting.adjourn();
    if (job.waits_at_gate && !is_gate_open) {
        wait_at_gate(meeting.own_signals().gates[job.lane]);
    }
}

#define KERNEL_OF(threads, name)                                                                   \
    extern "C" __global__ void __launch_bounds__(threads, GPU_BLOCK_THREADS *GPU_BLOCKS_PER_SM /   \
                                                              threads) ncclDevKernel_Rondo_##name

#define KERNEL(name) KERNEL_OF(GPU_BLOCK_THREADS, name)

/* Every byte of a kernel's arguments slows its launch, so only one has room for all the steps. */
template <int count> struct alignas(8) Steps { gpu_step steps[count]; };

KERNEL(reduce)(const __grid_constant__ gpu_job job, const __grid_constant__ Steps<1> own) {
    meet_and_work<Reducer>(job, own.steps);
}

KERNEL(move)
(const __grid_constant__ gpu_job job, const __grid_constant__ Steps<GPU_MAX_RANKS> own) {
    meet_and_work<Copier>(job, own.steps);
}

KERNEL_OF(GPU_TRAY_THREADS, trays)
(const __grid_constant__ gpu_job job, const __grid_constant__ gpu_tray_job tray_job) {
    __shared__ Slice slice;
    __shared__ gpu_agenda agenda;
    const Meeting meeting{job, nullptr, agenda};
    gpu_desk &desk = meeting.desk();
    const Trays trays{meeting, tray_job, {job, load_shared(desk.meetings) + 1}};
    if (tray_job.lays) {
        trays.lay();
    }
    if (!tray_job.collects) {
        return;
    }
    /* A loop, so that the arithmetic is compiled once. */
#pragma unroll 1
    for (bool is_alone = gridDim.x == 1;; is_alone = true) {
        trays.collect(slice, is_alone);
        if (!is_alone && !__syncthreads_or(finish(desk))) {
            return;
        }
        if (is_alone || !trays.have_others_given_up()) {
            break;
        }
    }
    trays.conclude();
}

/* The grid has a row for each chunk. */
KERNEL(copy)(const __grid_constant__ gpu_copy copy) {
    __shared__ Slice slice;
    if (copy.gate && blockIdx.x + blockIdx.y + threadIdx.x == 0) {
        check_release(load_shared(reinterpret_cast<const gpu_gate *>(copy.gate)->released));
    }
    const size_t bytes =
        tiling_piece_length(&copy.tiling, blockIdx.y, copy.tile) * copy.element_bytes;
    const size_t slice_bytes = slice_bytes_for(bytes, 1);
    for (size_t offset = blockIdx.x * slice_bytes; offset < bytes;
         offset += gridDim.x * slice_bytes) {
        copy_bytes(slice, copy.to + blockIdx.y * copy.to_stride + offset,
                   copy.from + blockIdx.y * copy.from_stride + offset,
                   min(slice_bytes, bytes - offset));
    }
}

__device__ static void copy_rows(Slice &slice, const ferry_copy &copy) {
    if (copy.row_count == 0) {
        return;
    }
    const size_t slice_bytes = slice_bytes_for(copy.row_bytes, copy.row_count);
    const size_t slices_per_row = divide_up(copy.row_bytes, slice_bytes);
    for (size_t index = blockIdx.x; index < slices_per_row * copy.row_count; index += gridDim.x) {
        const size_t row = index / slices_per_row;
        const size_t offset = (index - row * slices_per_row) * slice_bytes;
        copy_bytes(slice, copy.to + row * copy.to_stride + offset,
                   copy.from + row * copy.from_stride + offset,
                   min(slice_bytes, copy.row_bytes - offset));
    }
}

__device__ static void hand_in_ticket(ferry_berth &berth, const ferry_job &job) {
    ferry_ticket ticket = job.ticket;
    for (uint32_t i = 0; i < job.scalar_bytes; i++) {
        const uint64_t byte = reinterpret_cast<const volatile uint8_t *>(job.scalar_address)[i];
        ticket.scalar |= byte << 8 * i;
    }
    berth.ticket = ticket;
    *const_cast<volatile uint8_t *>(&berth.gate.open) = 0;
}

/* Once its stream is released the berth holds nothing of worth, and the buffers are left alone. */
KERNEL(ferry)(const __grid_constant__ ferry_job job) {
    __shared__ Slice slice;
    ferry_berth &berth = *reinterpret_cast<ferry_berth *>(job.berth);
    if (__syncthreads_or(threadIdx.x == 0 && check_release(load_shared(berth.gate.released)))) {
        return;
    }
    if (job.has_ticket && blockIdx.x == 0 && threadIdx.x == 0) {
        hand_in_ticket(berth, job);
    }
    const bool loads_first = blockIdx.x % 2; /* so that the bus is busy in both directions */
    copy_rows(slice, loads_first ? job.load : job.unload);
    copy_rows(slice, loads_first ? job.unload : job.load);
}

KERNEL(stamp)(const __grid_constant__ stamp_job job) {
    stamp_log &log = *reinterpret_cast<stamp_log *>(job.log);
    gpu_stamp stamp = job.stamp;
    stamp.time = gpu_time();
    if (!job.counter) {
        store_shared(log.clock_reading, stamp.time);
        return;
    }
    const uint64_t number = atomicAdd(reinterpret_cast<unsigned long long *>(job.counter), 1) + 1;
    stamp.call = job.call ? load_shared(*reinterpret_cast<uint32_t *>(job.call)) : 0;
    stamp.arrived = job.arrived ? load_shared(*reinterpret_cast<int64_t *>(job.arrived)) : 0;
    gpu_stamp &place = log.stamps[number % STAMP_LOG_LENGTH];
    copy_words(&place, &stamp, sizeof stamp);
    __threadfence_system();
    store_shared(place.number, number);
}
