// A module of its own, since it takes the driver longer to compile than all other kernels, and a load does not need it.

#include "codec.cuh"

// Measures the chunk at each task's `from`. The result is its compressed length, or 65,536 if it has to stay raw. If
// that is the task's `len`, it goes to `to`, and is decompressed again and compared. So a `len` of 0 only measures.
extern "C" __global__ void __launch_bounds__(codec::THREADS, 1) gpunap_compress(codec::Task *tasks, u64 count) {
    codec::do_tasks(tasks, count, [](u64 from, u64 to, u32 len) { return codec::compress(from, to, len); });
}
