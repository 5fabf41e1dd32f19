// What this machine has: each CPU instruction set, serial and threaded, and each supported GPU with
// each kernel that it can run.
#include <cstdlib>

#include "support/backend.h"

namespace trunkline::test {
namespace {

Backend cpu(const std::string& isa, int threads) {
  const auto select = [=] {
    set_isa(isa);
    set_num_threads(threads);
  };
  return {.name = isa + (threads == 1 ? "_serial" : "_threaded"),
          .device = Device::cpu(),
          .kernel = isa,
          .select = select,
          .resize = set_num_threads,
          .is_slow = std::getenv("TRUNKLINE_TEST_SLOW_CPU") != nullptr};
}

Backend gpu(int index, const std::string& kernel) {
  Backend backend{.name = "cuda" + std::to_string(index) + "_" + kernel,
                  .device = Device::cuda(index),
                  .kernel = kernel,
                  .select = [=] { set_gpu_kernel(kernel == "sm80" ? kernel : ""); }};
#ifdef TL_HAS_CUDA
  backend.new_queue = [=] { return cuda_queue(Device::cuda(index)); };
#endif
  return backend;
}

}  // namespace

std::vector<Backend> backends() {
  static const Info machine = info();  // before any test has forced a kernel
  std::vector<Backend> all;
  for (const std::string& isa : machine.isas) {
    if (isa == "neonfp16") continue;  // it has a bound of its own: arm_fp16_test.cpp
    for (const int threads : {1, 3}) all.push_back(cpu(isa, threads));
  }
  for (int index = 0; index < std::ssize(machine.gpus); ++index) {
    if (machine.gpus[index].kernel == "sm90") all.push_back(gpu(index, "sm90"));
    if (machine.gpus[index].supported) all.push_back(gpu(index, "sm80"));
  }
  return all;
}

}  // namespace trunkline::test
