// What this machine has: each CPU instruction set, serial and threaded, and each supported GPU.
#include "support/backend.h"

namespace trunkline::test {

std::vector<Backend> backends() {
  const Info machine = info();
  std::vector<Backend> all;
  for (const std::string& isa : machine.isas) {
    for (const int threads : {1, 3}) {
      const auto select = [=] {
        set_isa(isa);
        set_num_threads(threads);
      };
      all.push_back({isa + (threads == 1 ? "_serial" : "_threaded"), Device::cpu(), select});
    }
  }
  for (int index = 0; index < std::ssize(machine.gpus); ++index) {
    if (!machine.gpus[index].supported) continue;
    all.push_back({"cuda" + std::to_string(index), Device::cuda(index), [] {}});
  }
  return all;
}

}  // namespace trunkline::test
