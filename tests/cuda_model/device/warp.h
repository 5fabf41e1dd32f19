// Instructions that the 32 lanes of a warp execute together.
#pragma once

#include <array>
#include <string_view>

#include "device/thread_set.h"

namespace trunkline::cuda_model {

class Warp {
 public:
  /// Waits for all lanes to bring their operands. The last to come executes the instruction for
  /// all, as `execute(operands_of)`, where `operands_of(lane)` is an `Operands&`.
  template <class Operands, class Execute>
  void collective(std::string_view instruction, Operands& mine, Execute execute) {
    if (!join(instruction, &mine)) return;
    execute([this](int lane) -> Operands& { return *static_cast<Operands*>(operands_[lane]); });
  }

  /// A collective with nothing to exchange.
  void converge(std::string_view instruction) { join(instruction, nullptr); }

 private:
  /// Returns true to the last lane, which runs on before any other.
  bool join(std::string_view instruction, void* operands);

  std::string_view instruction_;
  std::array<void*, kWarpThreads> operands_{};
  int joined_ = 0;
  ThreadSet waiters_;
};

}  // namespace trunkline::cuda_model
