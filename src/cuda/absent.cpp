#include "core/require.h"
#include "cuda/backend.h"

namespace trunkline::cuda {
namespace {

[[noreturn]] void refuse(int device) {
  fail("the arrays are on ", Device::cuda(device),
       ", but trunkline was built without CUDA. Install it again with nvcc on PATH, or move the "
       "arrays to the CPU.");
}

}  // namespace

bool is_built() { return false; }

std::vector<GpuInfo> gpus() { return {}; }

void choose_kernel(std::string_view name) {
  require(name.empty(), "kernel is '", name,
          "', but trunkline was built without CUDA. Install it again with nvcc on PATH.");
}

std::shared_ptr<void> allocate(int device, size_t) { refuse(device); }
void copy(int device, void*, const void*, size_t, Stream) { refuse(device); }
std::string_view kernel_name(int device) { refuse(device); }
bool is_capturing(int device, Stream) { refuse(device); }
std::unique_ptr<plan::Runner> make_runner(int device, const Shape&, int, Lifetime) {
  refuse(device);
}
void merge(int device, const MergeProblem&, Stream) { refuse(device); }
void append(int device, const AppendProblem&, Stream) { refuse(device); }
void backward(int device, const BackwardProblem&, const plan::BatchArrays&, Stream) {
  refuse(device);
}
void move_pages(int device, const PageMemory&, const PageMemory&, std::span<const PageMove>,
                Stream) {
  refuse(device);
}

}  // namespace trunkline::cuda
