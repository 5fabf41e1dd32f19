// The options of a run that change its scores and its last step.
#pragma once

#include <optional>

#include "api/layer.h"
#include "api/reads.h"
#include "core/work.h"

namespace trunkline::api {

/// What arrays by request and head must fit.
struct Broadcast {
  std::optional<int64_t> requests;  ///< absent if a graph may change it
  int64_t heads;
  Device device;
};

inline bool is_one(const Scale& scale) {
  return std::holds_alternative<double>(scale) && std::get<double>(scale) == 1;
}

Factors check_scale(const char* name, const Scale& scale, const Broadcast& to, Reads& reads);

/// Fills in `scoring` and `ending`.
void check_scoring(const RunOptions& options, const Layer& layer, std::optional<int64_t> requests,
                   Problem& problem, Reads& reads);

/// For a plan's rows on the host.
void check_tree_width(const Scoring& scoring, const Work& work);

}  // namespace trunkline::api
