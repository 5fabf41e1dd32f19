// A batch's arrays, checked as far as the host can without waiting for a GPU.
#pragma once

#include <optional>

#include "api/checks.h"
#include "plan/requests.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

constexpr int64_t kMaxRequests = int64_t{1} << 24;

/// Reads only shapes.
plan::BatchArrays check_batch(const Batch& batch, const Purpose& purpose);

/// Checks `cu_seqlens_q` if that is on the host. Absent if it is on a GPU.
std::optional<int64_t> count_query_tokens(const plan::BatchArrays& batch, const Shape& shape);

/// Waits for `stream`. A bad value gives 0, and is left for the planner to find.
int64_t fetch_query_tokens(const plan::BatchArrays& batch, const Shape& shape, Device device,
                           Stream stream);

}  // namespace trunkline::api
