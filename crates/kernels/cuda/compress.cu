// A module of its own, since it takes the driver longer to compile than all other kernels, and a load does not need it.

#include "codec.cuh"

// Compresses the chunk at each task's `from`, decompresses it again and compares. The result is its length, or 65,536
// if it has to stay raw. It goes to `to` if that length is the task's `len`, so a `len` of 0 only measures.
extern "C" __global__ void __launch_bounds__(codec::THREADS, 1) gpunap_compress(codec::Task *tasks, u64 count) {
    codec::do_tasks(tasks, count, [](u64 from, u64 to, u32 len) { return codec::compress(from, to, len); });
}
