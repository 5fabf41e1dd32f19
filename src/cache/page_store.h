// The memory of a paged cache.
#pragma once

#include "core/page_copy.h"
#include "trunkline/paged_cache.h"

namespace trunkline::cache {

/// A layer's page is its K, [kv_heads, page_size, head_dim], and then its V likewise. Of four
/// layouts, decode on a CPU read this one fastest.
class PageStore {
 public:
  /// Checks the format and the size.
  PageStore(const PagedCache::Format& format, int64_t pages);

  const PagedCache::Format& format() const { return format_; }
  const std::shared_ptr<void>& memory() const { return memory_; }
  int64_t page_bytes() const { return pages_.layers * pages_.page_bytes; }

  MutableView k_cache(int64_t layer) const;
  MutableView v_cache(int64_t layer) const;

  /// No move's target may be another's source.
  void copy_from(const PageStore& source, std::span<const PageMove> moves, Stream stream) const;

 private:
  int64_t v_dim() const { return format_.v_dim.value_or(format_.head_dim); }

  PagedCache::Format format_;
  std::shared_ptr<void> memory_;
  PageMemory pages_;
};

}  // namespace trunkline::cache
