// Exact attention over a paged KV cache that reads each shared page once.
//
// A bad argument throws std::invalid_argument (TypeError, if its dtype is the trouble) before
// anything is written. A failure of the device throws std::runtime_error. Bad values that lie on a
// GPU cannot throw without stalling it: their rows come out NaN, and `Plan::check` names the first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "trunkline/runtime.h"
#include "trunkline/view.h"

namespace trunkline {

struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// One layer's tensors. The last dimension is contiguous; the other strides are free.
///
/// For latent attention (MLA), `v_cache` is a view of the first columns of `k_cache`, and each row
/// is then read once. Its rotary part may also lie apart: see `Rope`.
struct Inputs {
  /// A score is q.k + q_rope.k_rope. `v_cache` must then be `k_cache` itself.
  struct Rope {
    View q;        ///< [tokens, q_heads, rope_dim]
    View k_cache;  ///< [pages, page_size, kv_heads, rope_dim]
  };

  View q;        ///< [tokens, q_heads, qk_dim]
  View k_cache;  ///< [pages, page_size, kv_heads, qk_dim]
  View v_cache;  ///< [pages, page_size, kv_heads, v_dim]
  std::optional<Rope> rope{};
};

/// They may not overlap the inputs, except that `out` may be q itself, or one part of a merge.
struct Outputs {
  MutableView out;                   ///< [tokens, q_heads, v_dim], in q's dtype or float32
  std::optional<MutableView> lse{};  ///< [tokens, q_heads], float32, natural log
};

/// One step's requests, as int32 or int64 with any strides, on the CPU or on the cache's device.
struct Batch {
  View block_table;  ///< [batch, max_pages]; entries that no query sees are never read
  View seq_lens;     ///< [batch], including the query tokens
  std::optional<View> cu_seqlens_q{};  ///< [batch + 1]; absent: one query token per request
  /// [batch + 1]. With it, `block_table` is a vector, and request i's row starts at entry
  /// `page_indptr[i]` and ends before `page_indptr[i + 1]` (CSR).
  std::optional<View> page_indptr{};
};

/// A query at position p sees keys p - left to p + right. -1 is no bound.
struct Window {
  std::int64_t left = -1;
  std::int64_t right = -1;
};

/// The largest batch that a plan is to take. Its memory follows from this, whatever a table holds.
struct Capacity {
  std::int64_t requests = 0;
  std::int64_t query_tokens = 0;
  /// The table's width; for CSR, its entries per request on average. Absent: as the tables need.
  std::optional<std::int64_t> max_pages{};
};

/// Memory that the caller owns, at any alignment.
struct Buffer {
  void* data = nullptr;
  std::size_t bytes = 0;
  Device device{};
};

struct PlanOptions {
  bool share = true;   ///< read pages that several requests hold only once, where that pays
  bool causal = true;  ///< queries are the last tokens of their sequence and see no later one
  Window window{};
  int num_splits = 0;  ///< cut every KV range into this many parts; 0 leaves it to the planner
  /// A query's bits then depend on nothing but its own q and the K and V that it sees.
  bool batch_invariant = false;
  int sm_margin = 0;  ///< SMs to leave to other kernels; the CPU ignores it
  /// With it, q may be padded past the end of `cu_seqlens_q`. Absent: the largest batch so far.
  std::optional<Capacity> capacity{};
  /// For partial states, of `workspace_bytes` or more. It holds nothing between runs, so plans that
  /// never run at once may share it. It must outlive the plan's runs. Absent: the plan has its own.
  std::optional<Buffer> workspace{};
};

struct RunOptions {
  std::optional<double> scale{};  ///< multiplies q.k; absent: 1 / sqrt(qk_dim + rope_dim)
};

struct PlanStats {
  std::int64_t requests = 0;
  std::int64_t query_tokens = 0;
  std::int64_t kv_bytes_read = 0;   ///< by one run, a shared range counted once
  std::int64_t kv_bytes_saved = 0;  ///< what reading per request would add to that
  std::int64_t shared_nodes = 0;    ///< ranges that are read once for several requests
  std::int64_t declined_nodes = 0;  ///< common ranges too short to pay for sharing
  std::int64_t work_items = 0;
  std::int64_t workers = 0;          ///< threads or SMs that a run uses
  std::int64_t workspace_bytes = 0;  ///< of partial states
  std::string kernel;                ///< an instruction set of `Info::isas`, "sm90" or "sm80"
};

/// The schedule of one step: made once, run for every layer.
///
/// A plan copies what it needs from the batch, so the caller may overwrite the table at once. It
/// has one workspace, so calls on one plan take turns; separate plans run at the same time.
class Plan {
 public:
  /// Of `inputs`, reads only the shapes, dtypes and device, and whether V is a view of K. A GPU
  /// plans on `stream`.
  Plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options = {},
       Stream stream = nullptr);
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;
  ~Plan();

  /// Plans another batch in place. If it throws, the old batch stays planned.
  ///
  /// With a `capacity` and a batch on the GPU, it allocates nothing and waits for nothing. Without
  /// a `capacity`, the plan grows as needed until a CUDA graph captures it.
  void update(const Batch& batch, Stream stream = nullptr);

  /// Allocates nothing and, on a GPU, waits for nothing.
  void run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options = {},
           Stream stream = nullptr);

  // On a GPU, these three wait for `stream` and for the plan's last call.

  /// Throws std::invalid_argument for the first bad value of the planned batch, if it has one.
  void check(Stream stream = nullptr) const;

  PlanStats stats(Stream stream = nullptr) const;

  /// The stats and the forest of shared ranges, for people.
  std::string describe(Stream stream = nullptr) const;

  class Impl;

 private:
  std::unique_ptr<Impl> impl_;
};

/// The size of `PlanOptions::workspace` for a plan of these arguments. Reads only their shapes.
std::size_t workspace_bytes(const Inputs& inputs, const Batch& batch,
                            const PlanOptions& options = {});

/// Plans and runs.
void paged_attention(const Inputs& inputs, const Batch& batch, const Outputs& outputs,
                     const PlanOptions& plan_options = {}, const RunOptions& run_options = {},
                     Stream stream = nullptr);

/// Combines attention over disjoint sets of keys into attention over their union.
///
/// `outs` is [parts, tokens, heads, dim] and `lses` is float32 [parts, tokens, heads]. A part whose
/// LSE is infinite is empty, and its output is ignored.
void merge(const View& outs, const View& lses, const Outputs& outputs, Stream stream = nullptr);

/// Writes k and v, [tokens, kv_heads, dim], into the caches, converting to the caches' dtype.
///
/// Where `v_cache` is the first columns of `k_cache`, v must be those of k.
/// `slots` is [tokens]: page * page_size + offset, or negative to skip the token. A slot past the
/// end is an error on the CPU; on a GPU, where finding out would stall the stream, it is skipped.
void append(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
            const View& slots, Stream stream = nullptr);

}  // namespace trunkline
