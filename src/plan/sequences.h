// A batch without a table, as the backward pass takes it. That needs no more of a plan.
#pragma once

#include "core/backward.h"
#include "plan/requests.h"

namespace trunkline::plan {

/// For a request without a fault.
TL_INLINE Sequence sequence_of(const Request& request, const BatchArrays& batch) {
  const int32_t first_key = request.given_row * batch.page_tokens + request.shift;
  return {{request.queries.begin, request.queries.begin + request.used_queries},
          {first_key, first_key + request.length}};
}

}  // namespace trunkline::plan
