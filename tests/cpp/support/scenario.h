// The arrays of a case, with poison in everything that attention must not read.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "support/array.h"
#include "support/case.h"
#include "support/mask.h"
#include "support/rotary.h"

namespace trunkline::test {

struct Result {
  Array out;
  Array lse;
  std::string side_effect{};  ///< how the run left its inputs other than it should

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

/// A real one: neither unused nor padding.
struct QueryToken {
  int token;
  int request;
  int number;  ///< among its request's
  int position;
};

/// Pages are shuffled, and page 0 is unused. Slots that no query sees hold NaN, and table entries
/// that no query sees hold wild ids.
struct Scenario {
  /// Tests of the planner, which reads no K or V, save the time to fill them.
  enum Contents : std::uint8_t { kEverything, kTablesOnly };

  /// The arrays that a call which appends may write.
  struct Tensors {
    Array q, q_rope, k_cache, v_cache, k_rope_cache;

    std::array<Array, 5> all() const { return {q, q_rope, k_cache, v_cache, k_rope_cache}; }
    void assign(const Tensors& other) const {
      for (std::size_t i = 0; i < all().size(); ++i) all()[i].assign(other.all()[i]);
    }
    Tensors clone() const {
      return {q.clone(), q_rope.clone(), k_cache.clone(), v_cache.clone(), k_rope_cache.clone()};
    }
  };

  explicit Scenario(Case description, Contents contents = kEverything);

  Inputs inputs(Device device) const;
  Batch batch(Device device) const;
  RunOptions options(Device device) const;
  Plan plan(Device device) const;

  /// Filled with NaN.
  Result blank_result() const;
  Result run(Plan& plan, Device device) const;
  Result run(Device device) const;

  /// Fetches what a call has left.
  Result collect(Result result) const;

  /// How the inputs differ from what a run should leave; empty if they do not. Then takes back, on
  /// the host, what the run appended.
  std::string first_side_effect() const;

  /// Whether q and the caches are as they were before any call.
  bool is_untouched() const;

  /// Takes the values of a scenario with the same shapes and layout.
  void assign(const Scenario& other);

  std::vector<QueryToken> queries() const;

  /// The page and the place in it.
  Index slot(int request, int position) const;

  /// Of q, K and V.
  std::array<double, 3> scales(int request, int kv_head) const;
  double slope(int request, int head) const;

  Tensors tensors() const { return {q, q_rope, k_cache, v_cache, k_rope_cache}; }

  /// Of [tokens, ...], or of [batch, seq, ...] if q is.
  Array token_array(DType dtype, Shape rest, Layout layout) const;

  Case spec;  ///< with its precision, its padding and every request's pages filled in
  Array q, k_cache, v_cache;   ///< packed keys are one page here
  Array q_rope, k_rope_cache;  ///< without columns, unless the rotary part lies apart

  // Each of these exists only if the case has it.
  Array block_table, seq_lens, cu_seqlens_q, page_indptr, cu_seqlens_k, seqused_q, left_pad,
      batch_index;
  Array alibi_slopes, sink_logits, tree_mask, q_scale, k_scale, v_scale;
  Array k, v, k_rope, rotated_q;
  RotaryTables rotary;

  Tensors before;  ///< what a call is given
  Tensors used;    ///< what it attends with, once it has appended and turned
  int page_tokens = 0;
  std::vector<int> starts;                ///< of each request's tokens, in its row of pages
  int query_tokens = 0;                   ///< of q's rows, those that are not padding
  std::int64_t distinct_kv_bytes = 0;     ///< of the slots that some query sees
  std::int64_t per_request_kv_bytes = 0;  ///< the same, counted once for each request

 private:
  // In tables.cpp.
  void place_requests(std::mt19937& random);
  void make_batch();

  // In contents.cpp.
  void allocate_inputs();
  void make_scoring();
  void fill_inputs(Contents contents, std::mt19937& random);
};

}  // namespace trunkline::test
