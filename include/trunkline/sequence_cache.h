// One sequence's K and V for one layer, in memory that grows: the cache for local inference.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "trunkline/trunkline.h"

namespace trunkline {

/// Its memory is [kv_heads, capacity, 2, head_dim]: each head's tokens lie end to end, a token's K
/// followed by its V. Attention reads that in place.
///
/// A call that throws, for a bad argument or for lack of memory, leaves the cache as it was. As
/// with a standard container, calls must take turns, and on a GPU the caller orders those that are
/// on different streams. A call that grows the cache waits for its stream; no other call waits. The
/// length lives on the host, so a CUDA graph cannot capture these calls.
class SequenceCache {
 public:
  struct Format {
    std::int64_t kv_heads = 0;
    std::int64_t head_dim = 0;
    DType dtype = DType::float16;
    Device device{};
  };

  /// Has room for at least `capacity` tokens.
  explicit SequenceCache(const Format& format, std::int64_t capacity = 0, Stream stream = nullptr);
  SequenceCache(SequenceCache&&) noexcept = default;
  SequenceCache& operator=(SequenceCache&&) noexcept = default;

  const Format& format() const { return format_; }
  std::int64_t length() const { return length_; }
  std::int64_t capacity() const { return storage_.capacity; }

  /// Adds k and v, [tokens, kv_heads, head_dim], as `trunkline::append` would write them. A rotary
  /// embedding without `positions` turns each token by its place in the sequence.
  void append(const View& k, const View& v, const AppendOptions& options = {},
              Stream stream = nullptr);

  /// Adds the `appended` tokens, if any, and then attends to the whole sequence, whose last tokens
  /// are the queries. q is [tokens, q_heads, head_dim]. The cache keeps no scales: give every call
  /// the same `k_scale` and `v_scale`.
  void attend(const View& q, const std::optional<Inputs::Appended>& appended,
              const Outputs& outputs, const PlanOptions& plan_options = {},
              const RunOptions& run_options = {}, Stream stream = nullptr);

  /// Makes room for at least `capacity` tokens in all. Growth is always by half or more, so the
  /// time spent on copies is linear in the tokens.
  void reserve(std::int64_t capacity, Stream stream = nullptr);

  /// Keeps the first `length` tokens, and all the memory.
  void truncate(std::int64_t length);
  void clear() { length_ = 0; }

  /// [length, kv_heads, head_dim], in place. Valid until the cache grows or ends, or for as long
  /// as the caller holds what `memory` returned at the same time.
  MutableView keys() const { return tokens_of(storage_, Side::k, length_); }
  MutableView values() const { return tokens_of(storage_, Side::v, length_); }
  std::shared_ptr<void> memory() const { return storage_.memory; }

 private:
  enum class Side : std::uint8_t { k, v };

  /// K and V, and after them the numbers from 0 to `capacity`, which serve as slots and positions.
  struct Storage {
    std::shared_ptr<void> memory;
    std::int64_t capacity = 0;
  };

  /// The present storage if it is large enough, or else a larger copy.
  Storage storage_for(std::int64_t tokens, Stream stream) const;
  std::int64_t length_after(const View& k, const View& v) const;

  MutableView tokens_of(const Storage& storage, Side side, std::int64_t tokens) const;
  MutableView page_of(const Storage& storage, Side side) const;
  MutableView numbers_of(const Storage& storage, std::int64_t first, std::int64_t end) const;

  Format format_;
  Storage storage_;
  std::int64_t length_ = 0;
};

}  // namespace trunkline
