// The CUDA model, with each kernel in each completion order. One SM takes every item in turn
// through one ring; 132, as on an H100, cut the work finely.
#include "cuda_model/control.h"
#include "support/backend.h"

namespace trunkline::test {
namespace {

/// Device 0 stays current, whichever holds the arrays.
Backend model(const std::string& kernel, const char* name, const cuda_model::Machine& machine,
              Device device = Device::cuda()) {
  const auto select = [=] {
    cuda_model::machine() = machine;
    set_gpu_kernel(machine.major == 9 && kernel == "sm80" ? kernel : "");
  };
  return {.name = kernel + "_" + name,
          .device = device,
          .kernel = kernel,
          .select = select,
          .resize = [](int sms) { cuda_model::machine().sms = sms; },
          .new_queue = [=] { return cuda_queue(device); },
          .modelled = true,
          .is_slow = true};
}

}  // namespace

std::vector<Backend> backends() {
  using enum cuda_model::Order;
  return {
      model("sm90", "earliest_132_sms", {.sms = 132, .order = earliest}),
      model("sm90", "latest_1_sm", {.sms = 1, .order = latest}),
      model("sm90", "random_5_sms", {.sms = 5, .order = random, .seed = 1}, Device::cuda(1)),
      model("sm80", "earliest_108_sms", {.sms = 108, .major = 8, .minor = 0, .order = earliest}),
      model("sm80", "latest_2_sms_99_kb", {.sms = 2, .major = 8, .minor = 6, .order = latest}),
      model("sm80", "random_7_sms_forced", {.sms = 7, .order = random, .seed = 2})};
}

}  // namespace trunkline::test
