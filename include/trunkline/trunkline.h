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
#include <variant>
#include <vector>

#include "trunkline/runtime.h"
#include "trunkline/view.h"

namespace trunkline {

struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// A rotary embedding. Of a vector's first rotary_dim columns, each pair (x, y) becomes
/// (x cos - y sin, y cos + x sin). Of a latent, the columns are those beyond V.
struct Rotary {
  View cos;  ///< [max_positions, rotary_dim / 2], in any floating dtype of 16 or 32 bits
  View sin;
  bool interleaved = false;  ///< pairs are (2i, 2i + 1), and not (i, i + rotary_dim / 2)
  /// [tokens], on the caches' device. Absent, in attention: each token's place in its sequence.
  std::optional<View> positions{};
};

/// One layer's tensors. The last dimension is contiguous; the other strides are free.
///
/// If q is [batch, seq, q_heads, qk_dim], each request has `seq` query tokens, and [batch, seq]
/// stands for [tokens] in every other array of the call.
///
/// For latent attention (MLA), `v_cache` is a view of the first columns of `k_cache`, and each row
/// is then read once. Its rotary part may also lie apart: see `Rope`.
struct Inputs {
  /// A score is q.k + q_rope.k_rope. `v_cache` must then be `k_cache` itself.
  struct Rope {
    View q;        ///< [tokens, q_heads, rope_dim]
    View k_cache;  ///< [pages, page_size, kv_heads, rope_dim]
  };

  /// The query tokens' own K and V. The call first writes them into the caches, as `append` does.
  struct Appended {
    View k;                        ///< [tokens, kv_heads, qk_dim]
    View v;                        ///< [tokens, kv_heads, v_dim]
    std::optional<View> k_rope{};  ///< [tokens, kv_heads, rope_dim], if there is a `Rope`
    /// Turns k before it is stored, and q before it is used.
    std::optional<Rotary> rotary{};
    /// With `rotary`: room like q, or like `Rope::q` if there is one. It may be that array itself.
    std::optional<MutableView> rotated_q{};
  };

  View q;        ///< [tokens, q_heads, qk_dim]
  View k_cache;  ///< [pages, page_size, kv_heads, qk_dim]
  View v_cache;  ///< [pages, page_size, kv_heads, v_dim]
  std::optional<Rope> rope{};
  std::optional<Appended> appended{};
};

/// They may not overlap the inputs, except that `out` may be q itself, or one part of a merge.
struct Outputs {
  /// [tokens, q_heads, v_dim], in float32 or in q's dtype; for an FP8 q, in bfloat16
  MutableView out;
  std::optional<MutableView> lse{};  ///< [tokens, q_heads], float32, natural log
};

/// One step's requests, as int32 or int64 with any strides, on the CPU or on the cache's device.
struct Batch {
  /// [batch, max_pages]; entries that no query sees are never read.
  /// Left as `{}`, the caches are dense: request i has page i, so `page_size` is their length.
  View block_table{};
  /// [batch], including the query tokens. For dense caches it may be left as `{}`: all they hold.
  View seq_lens{};
  /// [batch + 1]; absent: one query token per request, or `seq` of them
  std::optional<View> cu_seqlens_q{};
  /// [batch + 1]. With it, `block_table` is a vector, and request i's row starts at entry
  /// `page_indptr[i]` and ends before `page_indptr[i + 1]` (CSR).
  std::optional<View> page_indptr{};
  /// [batch + 1]. With it, there is no table, the caches are packed as [total, kv_heads, dim], and
  /// request i has their tokens from `cu_seqlens_k[i]` up to `cu_seqlens_k[i + 1]`.
  std::optional<View> cu_seqlens_k{};
  /// [batch]: how many of a request's query tokens are real. The rest give zeros and -inf.
  std::optional<View> seqused_q{};
  /// [batch]: how many of the `seq_lens` tokens come before the sequence's first. None sees them.
  std::optional<View> left_pad{};
  /// [batch]: each request's row of the table, or of dense caches, which may then have any number.
  std::optional<View> batch_index{};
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
  /// The first keys, which stay visible behind a window or a chunk. Its right edge still holds.
  std::int64_t sink_tokens = 0;
  /// If not 0, sequences are cut into chunks of this many tokens, and a query sees only its own.
  std::int64_t attention_chunk = 0;
  /// Whether the query heads of a KV head share its tiles. Absent: the planner's choice.
  std::optional<bool> pack_gqa{};
};

/// What stored values are multiplied by to give the true ones: a number, or a float32 array on the
/// caches' device that broadcasts to [batch, kv_heads].
using Scale = std::variant<double, View>;

/// Drops weights at random after the softmax, and enlarges the rest to make up for them. The LSE
/// stays as it was. Whether a weight is dropped depends only on the key, the request, the query
/// head and the two positions, so it is the same on every back end and in the backward pass.
struct Dropout {
  struct Key {
    std::uint64_t seed = 0;
    std::uint64_t offset = 0;  ///< give each call another
  };

  double probability = 0;  ///< from 0 up to, not including, 1
  /// Or int64 [2] on the caches' device: a seed and an offset, which each replay of a graph reads
  /// anew.
  std::variant<Key, View> key = Key{0, 0};
};

/// A score is `scale` q.k, then capped, then biased, then masked. Arrays lie on the caches' device.
struct RunOptions {
  std::optional<double> scale{};  ///< absent: 1 / sqrt(qk_dim + rope_dim)
  double softcap = 0;             ///< if not 0, a score s becomes softcap tanh(s / softcap)
  /// float32 that broadcasts to [batch, q_heads]. A score loses the slope times its distance.
  std::optional<View> alibi_slopes{};
  /// [q_heads]: one more score for each query, which counts in the LSE and has no value.
  std::optional<View> sink_logits{};
  /// Boolean [tokens, most queries of a request]: which of its request's query tokens each may see.
  /// It only hides keys, so `causal` and the window still hold.
  std::optional<View> tree_mask{};
  Scale q_scale = 1.0;
  Scale k_scale = 1.0;
  Scale v_scale = 1.0;  ///< the same as `k_scale`, in a call that divides a latent's new tokens
  Dropout dropout{};    ///< not with FP8, a latent, or an array for `v_scale`
};

struct AppendOptions {
  /// Values are divided by these, except from FP8 to FP8. An array broadcasts to [1, kv_heads].
  /// A latent has one scale: leave `v_scale` at 1, or give it the same as `k_scale`.
  Scale k_scale = 1.0;
  Scale v_scale = 1.0;
  std::optional<Rotary> rotary{};  ///< turns k, and needs `positions`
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

/// What a plan reads, and for whom: all that a kernel of the caller's own needs to run it.
///
/// A query's result is the merge of its attention over each range that has a row of it. A slot is
/// page * page_size + offset.
struct PlanRanges {
  /// A query token. With `sink_tokens`, each has a second row, which sees only those.
  struct Row {
    std::int64_t token;          ///< in q
    std::int64_t slot;           ///< of the token's own K and V; -1 if this row does not see them
    std::int64_t visible_begin;  ///< the positions that it sees
    std::int64_t visible_end;
  };

  /// Positions that are read once for adjacent rows, any of which may see only some or none.
  struct Range {
    std::int64_t rows_begin;
    std::int64_t rows_end;
    std::int64_t begin;
    std::int64_t end;
    std::int64_t first_slot;  ///< position p lies in `slots[first_slot + p - begin]`
    std::int64_t round;       ///< ranges of one round have no query token in common
  };

  std::vector<Row> rows;
  std::vector<Range> ranges;
  std::vector<std::int64_t> slots;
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

  /// Only for a plan on the CPU. To plan for another device, pass views with its arrays' shapes.
  PlanRanges ranges() const;

  class Impl;

 private:
  std::unique_ptr<Impl> impl_;
};

/// The size of `PlanOptions::workspace` for a plan of these arguments. Reads only their shapes.
std::size_t workspace_bytes(const Inputs& inputs, const Batch& batch,
                            const PlanOptions& options = {});

/// Plans and runs. For dense K and V, `batch` may be `{}`; a GPU then plans only once while the
/// shapes repeat.
void paged_attention(const Inputs& inputs, const Batch& batch, const Outputs& outputs,
                     const PlanOptions& plan_options = {}, const RunOptions& run_options = {},
                     Stream stream = nullptr);

/// Combines attention over disjoint sets of keys into attention over their union.
///
/// `outs` is [parts, tokens, heads, dim] and `lses` is float32 [parts, tokens, heads]. A part whose
/// LSE is infinite is empty, and its output is ignored.
void merge(const View& outs, const View& lses, const Outputs& outputs, Stream stream = nullptr);

/// Writes k and v, [tokens, kv_heads, dim], into the caches, converting to the caches' dtype. FP8
/// saturates at 448.
///
/// Where `v_cache` is the first columns of `k_cache`, v must be those of k.
/// `slots` is [tokens]: page * page_size + offset, or negative to skip the token. A slot past the
/// end is an error on the CPU; on a GPU, where finding out would stall the stream, it is skipped.
void append(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
            const View& slots, const AppendOptions& options, Stream stream = nullptr);

inline void append(const View& k, const View& v, const MutableView& k_cache,
                   const MutableView& v_cache, const View& slots, Stream stream = nullptr) {
  append(k, v, k_cache, v_cache, slots, AppendOptions{}, stream);
}

/// Writes x, [tokens, heads, dim], turned by `rotary`, which needs `positions`. `out` may be x.
///
/// A position outside the tables is an error on the CPU, and gives NaN on a GPU.
void rotate(const View& x, const Rotary& rotary, const MutableView& out, Stream stream = nullptr);

}  // namespace trunkline
