// How large a plan is: the capacity that it was given or has grown to, and the workspace for that.
#pragma once

#include <optional>

#include "plan/runner.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

class Sizing {
 public:
  Sizing() = default;

  /// Checks the options' `capacity` and `workspace`.
  Sizing(const PlanOptions& options, const Shape& shape, Device device);

  bool is_declared() const { return declared_.has_value(); }
  const std::optional<Buffer>& workspace() const { return workspace_; }

  /// The capacity once the plan holds `batch`. Throws if that is more than was declared.
  plan::Extent capacity_for(const plan::BatchArrays& batch, int64_t query_tokens) const;

  /// Throws if `is_captured` and the plan would have to grow, or if the workspace is too small.
  plan::Room room_for(const plan::Extent& capacity, const plan::Settings& settings,
                      bool is_captured) const;

  void grow_to(const plan::Extent& capacity) { capacity_ = capacity; }

  static size_t workspace_bytes(const plan::Extent& capacity, const plan::Settings& settings);

 private:
  plan::Extent grown_for(plan::Extent extent) const;

  std::optional<Capacity> declared_;
  std::optional<Buffer> workspace_;
  plan::Extent capacity_;
};

}  // namespace trunkline::api
