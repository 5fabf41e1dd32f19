#include "trunkline/runtime.h"

#include <cstring>

#include "core/require.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "cuda/backend.h"

namespace trunkline {

Info info() {
  return {.version = TL_VERSION,
          .isa = std::string(cpu::current_isa().name),
          .isas = cpu::isa_names(),
          .threads = cpu::thread_limit(),
          .cuda_built = cuda::is_built(),
          .gpus = cuda::gpus()};
}

void set_num_threads(int threads) {
  constexpr int kMaxThreads = 1024;
  require(threads >= 0 && threads <= kMaxThreads, "threads is ", threads, ". Give 1 to ",
          kMaxThreads, ", or 0 to follow OpenMP.");
  cpu::set_thread_limit(threads);
}

void set_isa(std::string_view isa) { cpu::choose_isa(isa); }

void set_gpu_kernel(std::string_view kernel) { cuda::choose_kernel(kernel); }

std::shared_ptr<void> allocate(Device device, size_t bytes) {
  return device.is_cpu() ? cpu::allocate(bytes) : cuda::allocate(device.index, bytes);
}

void copy(Device device, void* to, const void* from, size_t bytes, Stream stream) {
  if (bytes == 0) return;
  if (device.is_cpu()) {
    std::memcpy(to, from, bytes);
  } else {
    cuda::copy(device.index, to, from, bytes, stream);
  }
}

double measure_read_bytes_per_second(const void* memory, size_t bytes) {
  return cpu::measure_read_bytes_per_second(memory, bytes);
}

double measure_flops_per_second(DType dtype) { return cpu::measure_flops_per_second(dtype); }

}  // namespace trunkline
