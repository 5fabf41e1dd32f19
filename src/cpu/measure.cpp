// Measures the two limits of the CPU, from which a benchmark takes its floor.
#include <algorithm>
#include <chrono>

#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"

namespace trunkline::cpu {
namespace {

/// Runs `work(thread, threads)` on all threads; it returns how much it did.
template <class Work>
double per_second(Work work) {
  const int threads = thread_limit();
  std::atomic<int64_t> done = 0;
  Tickets parts(threads);
  const auto start = std::chrono::steady_clock::now();
  in_parallel(threads, [&](int, auto) {
    parts.take_each([&](int64_t part) { done += work(part, threads); });
  });
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return static_cast<double>(done) / elapsed.count();
}

}  // namespace

double measure_read_bytes_per_second(const void* memory, size_t bytes) {
  const Kernels& kernels = *current_isa().kernels;
  double best = 0;
  for (const int streams : {1, 2, 4, 8, 16}) {
    best = std::max(best, per_second([&](int64_t part, int parts) {
                      const auto length = static_cast<int64_t>(bytes / parts) & -4096;
                      kernels.read_memory(static_cast<const std::byte*>(memory) + part * length,
                                          length, streams);
                      return length;
                    }));
  }
  return best;
}

double measure_flops_per_second(DType dtype) {
  const Kernels& kernels = *current_isa().kernels;
  return per_second([&](int64_t, int) {
    int64_t flops = 0;
    kernels.multiply(dtype, &flops);
    return flops;
  });
}

}  // namespace trunkline::cpu
