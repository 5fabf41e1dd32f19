#include "support/mask.h"

#include <algorithm>
#include <cstdint>

namespace trunkline::test {

Range visible(const Request& request, int query, const PlanOptions& mask) {
  const std::int64_t position = request.position(query);
  const std::int64_t most = request.length + request.queries;
  const auto reach = [&](std::int64_t bound) { return bound < 0 ? most : std::min(bound, most); };
  std::int64_t begin = position - reach(mask.window.left);
  std::int64_t end = position + 1 + (mask.causal ? 0 : reach(mask.window.right));
  if (mask.attention_chunk > 0) {
    const std::int64_t chunk = reach(mask.attention_chunk);
    const std::int64_t first = position - (position % chunk + chunk) % chunk;
    begin = std::max(begin, first);
    end = std::min(end, first + chunk);
  }
  const auto clip = [&](std::int64_t at) {
    return static_cast<int>(std::clamp<std::int64_t>(at, 0, request.length));
  };
  return {clip(begin), clip(end)};
}

std::vector<int> with_sinks(Range range, const PlanOptions& mask) {
  std::vector<int> positions;
  for (int at = 0; at < range.begin && at < mask.sink_tokens; ++at) positions.push_back(at);
  for (int at = range.begin; at < range.end; ++at) positions.push_back(at);
  return positions;
}

std::vector<int> live(const Request& request, const PlanOptions& mask) {
  if (request.queries == 0) return {};
  return with_sinks(
      {visible(request, 0, mask).begin, visible(request, request.queries - 1, mask).end}, mask);
}

}  // namespace trunkline::test
