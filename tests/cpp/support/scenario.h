// The arrays of a case, with poison in everything that attention must not read.
#pragma once

#include <cstdint>
#include <vector>

#include "support/array.h"
#include "support/case.h"

namespace trunkline::test {

/// Positions [begin, end).
struct Range {
  int begin = 0;
  int end = 0;
};

Range visible(const Request& request, int query, const PlanOptions& mask);

struct Result {
  Array out;
  Array lse;

  Outputs on(Device device) const { return {out.on(device), lse.on(device)}; }
  void fetch() const {
    out.fetch();
    lse.fetch();
  }
  void assign(const Result& other) const {
    out.assign(other.out);
    lse.assign(other.lse);
  }
  bool same_bits(const Result& other) const {
    return out.bytes() == other.out.bytes() && lse.bytes() == other.lse.bytes();
  }
};

/// Pages are shuffled, and page 0 is unused. Slots that no query sees hold NaN, and table entries
/// that no query sees hold wild ids.
struct Scenario {
  /// Tests of the planner, which reads no K or V, save the time to fill them.
  enum Contents : std::uint8_t { kEverything, kTablesOnly };

  explicit Scenario(Case description, Contents contents = kEverything);

  Inputs inputs(Device device) const;
  Batch batch(Device device) const;
  Plan plan(Device device) const;

  /// Filled with NaN.
  Result blank_result() const;
  Result run(Plan& plan, Device device) const;
  Result run(Device device) const;

  Case spec;  ///< with its precision, its padding and every request's pages filled in
  Array q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, page_indptr;
  Array q_rope, k_rope_cache;             ///< without columns, unless the rotary part lies apart
  int query_tokens = 0;                   ///< of q's rows, those that are not padding
  std::int64_t distinct_kv_bytes = 0;     ///< of the slots that some query sees
  std::int64_t per_request_kv_bytes = 0;  ///< the same, counted once for each request
};

}  // namespace trunkline::test
