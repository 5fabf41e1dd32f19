// A batch's arrays, checked and readable by the host planner.
#pragma once

#include <vector>

#include "api/argument.h"
#include "plan/requests.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

class HostBatch {
 public:
  /// `device` is the cache's. Arrays that lie on it are fetched, which waits for `stream`.
  HostBatch(const Batch& batch, Device device, Stream stream);

  const plan::BatchArrays& arrays() const { return arrays_; }

  /// Throws the error for a value that the planner found to be bad.
  void refuse(plan::Fault fault, const Shape& shape) const;

  /// Call it once the planner has found no fault.
  void require_query_tokens(int64_t tokens) const;

 private:
  IndexArray fetch(const Argument& argument, Device device, Stream stream);
  int64_t query_tokens() const;

  plan::BatchArrays arrays_;
  std::vector<std::vector<int64_t>> fetched_;
};

}  // namespace trunkline::api
