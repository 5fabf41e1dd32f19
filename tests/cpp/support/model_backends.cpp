// The CUDA model, in each completion order. One SM takes every item in turn through one ring;
// 132, as on an H100, cut the work finely.
#include "cuda_model/control.h"
#include "support/backend.h"

namespace trunkline::test {

std::vector<Backend> backends() {
  using cuda_model::Order;
  const auto model = [](const char* name, const cuda_model::Machine& machine) {
    return Backend{name, Device::cuda(), [=] { cuda_model::machine() = machine; }, true};
  };
  return {model("earliest_132_sms", {.sms = 132, .order = Order::earliest}),
          model("latest_1_sm", {.sms = 1, .order = Order::latest}),
          model("random_5_sms", {.sms = 5, .order = Order::random, .seed = 1})};
}

}  // namespace trunkline::test
