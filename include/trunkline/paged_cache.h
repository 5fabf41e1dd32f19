// K and V of many sequences and all layers, in pages that the sequences share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "trunkline/trunkline.h"

namespace trunkline {

/// The cache has too few pages for a call, which has therefore changed nothing.
struct CacheFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A pool of reference-counted pages, and a table of them for each sequence. A page that several
/// sequences hold is copied when one of them goes on writing into it.
///
/// A call that throws leaves the cache as it was. As with a standard container, calls must take
/// turns, and on a GPU the caller orders those that are on different streams. The tables live on
/// the host, so a CUDA graph cannot capture these calls; it can capture attention over the pages.
class PagedCache {
 public:
  /// Never reused, so a sequence that has been freed is an error and not somebody else's.
  using Sequence = std::int64_t;
  using Tokens = std::span<const std::int64_t>;

  struct Format {
    std::int64_t layers = 1;
    std::int64_t kv_heads = 0;
    std::int64_t head_dim = 0;
    std::optional<std::int64_t> v_dim{};  ///< absent: `head_dim`
    bool latent = false;                  ///< V is the first `v_dim` columns of K, as in MLA
    std::int64_t page_size = 16;
    DType dtype = DType::float16;
    Device device{};
  };

  /// What attention needs to know of some sequences and their new tokens. It lies on the host.
  struct Step {
    std::int64_t max_pages = 0;
    std::vector<std::int32_t> block_table;  ///< [sequences, max_pages], padded with -1
    std::vector<std::int32_t> seq_lens;     ///< the new tokens included
    std::vector<std::int32_t> cu_seqlens_q;
    std::vector<std::int64_t> slots;      ///< of each new token, as `trunkline::append` takes them
    std::vector<std::int64_t> positions;  ///< of each new token in its sequence

    /// A view of the above.
    Batch batch() const;
  };

  /// The lowest free page is always taken first, so on a CPU those never needed cost no memory.
  PagedCache(const Format& format, std::int64_t pages);
  PagedCache(PagedCache&&) noexcept;
  PagedCache& operator=(PagedCache&&) noexcept;
  ~PagedCache();

  /// A new sequence. It holds the longest prefix of `tokens`, in whole pages, that the cache
  /// remembers.
  Sequence add(Tokens tokens = {});

  /// A new sequence with the first `length` tokens of another, or all of them. It takes no page.
  Sequence fork(Sequence sequence, std::optional<std::int64_t> length = {});

  /// Lengthens sequence i by `counts[i]` tokens. The caller then writes them in every layer: with
  /// `Inputs::appended`, or with `trunkline::append`. Does not wait for `stream`.
  Step extend(std::span<const Sequence> sequences, std::span<const std::int64_t> counts,
              Stream stream = nullptr);

  /// Extends one sequence and writes its new tokens. k and v are [layers, tokens, kv_heads, dim];
  /// for one layer, the first axis may be left out. A rotary embedding without `positions` turns
  /// each token by its place in the sequence. On a GPU it waits for the work already on `stream`.
  void append(Sequence sequence, const View& k, const View& v, const AppendOptions& options = {},
              Stream stream = nullptr);

  /// Declares that the sequence begins with `tokens`, and that they are written. `add` then finds
  /// their full pages, even once no sequence holds them, until the room is needed. Give only tokens
  /// that determine K and V: for one of several adapters, change the first token's number.
  void remember(Sequence sequence, Tokens tokens);

  /// Forgets all that is remembered, as a change of the model's weights calls for.
  void forget();

  /// Sequence i becomes what sequence `sources[i]` of the same list was, as in a beam search.
  void reorder(std::span<const Sequence> sequences, std::span<const std::int64_t> sources);

  /// Keeps the first `length` tokens.
  void truncate(Sequence sequence, std::int64_t length);
  void free(Sequence sequence);

  /// Grows to at least `pages`. It moves the memory, and waits for `stream`.
  void reserve(std::int64_t pages, Stream stream = nullptr);

  const Format& format() const;
  std::int64_t length(Sequence sequence) const;
  std::int64_t pages() const;
  std::int64_t used_pages() const;  ///< that some sequence holds; all others can be had
  std::int64_t page_bytes() const;  ///< over all layers

  /// [pages, page_size, kv_heads, dim], in place. Valid until the cache grows or ends, or for as
  /// long as the caller holds what `memory` returned at the same time.
  MutableView k_cache(std::int64_t layer = 0) const;
  MutableView v_cache(std::int64_t layer = 0) const;
  std::shared_ptr<void> memory() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace trunkline
