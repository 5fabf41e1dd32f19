#include "trunkline/sequence_cache.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "api/argument.h"
#include "cache/format.h"

namespace trunkline {
namespace {

/// Decode reads this many tokens of every head at a time. With a capacity that is an odd multiple
/// of it, those blocks fall into different sets of the processor's caches. With a power of two,
/// they would all compete for the same.
constexpr int64_t kBlockTokens = 16;
constexpr int64_t kMaxCapacity = kMaxLength - kBlockTokens;

int64_t grown_capacity(int64_t present, int64_t needed) {
  const int64_t blocks = ceil_div(std::max(needed, present + present / 2), kBlockTokens);
  return std::min((blocks | 1) * kBlockTokens, kMaxCapacity);
}

int64_t bytes_per_token(const SequenceCache::Format& format) {
  return format.kv_heads * 2 * format.head_dim * size_of(format.dtype);
}

api::Argument check_tokens(const char* name, const View& view, const char* layout, Device device) {
  const api::Argument tokens(name, view, 3, layout);
  return tokens.require_device(device, "the cache");
}

}  // namespace

SequenceCache::SequenceCache(const Format& format, int64_t capacity, Stream stream)
    : format_(format) {
  cache::check_elements(format.kv_heads, format.dtype, format.device);
  cache::check_dim("head_dim", format.head_dim, format.device.is_cpu() ? kMaxVDim : kMaxSeparateDim,
                   format.dtype, format.device);
  reserve(capacity, stream);
}

void SequenceCache::append(const View& k, const View& v, const AppendOptions& options,
                           Stream stream) {
  const int64_t length = length_after(k, v);
  Storage storage = storage_for(length, stream);
  const View places = numbers_of(storage, length_, length);
  AppendOptions placed = options;
  if (placed.rotary && !placed.rotary->positions) placed.rotary->positions = places;
  trunkline::append(k, v, page_of(storage, Side::k), page_of(storage, Side::v), places, placed,
                    stream);
  storage_ = std::move(storage);
  length_ = length;
}

void SequenceCache::attend(const View& q, const std::optional<Inputs::Appended>& appended,
                           const Outputs& outputs, const PlanOptions& plan_options,
                           const RunOptions& run_options, Stream stream) {
  const api::Argument checked = check_tokens("q", q, "[tokens, q_heads, head_dim]", format_.device);
  const int64_t queries = checked.size(0);
  const int64_t heads = checked.size(1);
  require(heads > 0 && heads % format_.kv_heads == 0, "q has ", heads,
          " heads, not a multiple of the cache's ", format_.kv_heads,
          ". Check that q is [tokens, q_heads, head_dim].");
  const int64_t length = appended ? length_after(appended->k, appended->v) : length_;
  require(!appended || queries == length - length_, "q has ", queries, " tokens, but k has ",
          length - length_, ". Give each new token a query, or append first and attend without k.");
  require(queries <= length, "q has ", queries, " tokens, but the cache holds ", length,
          ". Pass the queries' own k and v too.");
  Storage storage = storage_for(length, stream);
  // The length is an array, and not the page's size, so that one step's plan memory fits the next.
  const int64_t offsets[] = {0, queries};
  paged_attention({.q = q,
                   .k_cache = page_of(storage, Side::k),
                   .v_cache = page_of(storage, Side::v),
                   .appended = appended},
                  {.seq_lens = View::contiguous(&length, DType::int64, {1}),
                   .cu_seqlens_q = View::contiguous(offsets, DType::int64, {2})},
                  outputs, plan_options, run_options, stream);
  storage_ = std::move(storage);
  length_ = length;
}

void SequenceCache::reserve(int64_t capacity, Stream stream) {
  require(capacity >= 0 && capacity <= kMaxCapacity, "capacity is ", capacity, ". Give 0 to ",
          kMaxCapacity, " tokens.");
  storage_ = storage_for(capacity, stream);
}

void SequenceCache::truncate(int64_t length) {
  cache::check_kept_length(length, length_);
  length_ = length;
}

SequenceCache::Storage SequenceCache::storage_for(int64_t tokens, Stream stream) const {
  const Device device = format_.device;
  cache::refuse_capture(device, stream);
  if (storage_.memory && tokens <= storage_.capacity) return storage_;

  const int64_t capacity = grown_capacity(storage_.capacity, tokens);
  Storage larger{allocate(device, capacity * (bytes_per_token(format_) + sizeof(int32_t))),
                 capacity};
  std::vector<int32_t> numbers(capacity);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (length_ > 0) {
    trunkline::append(keys(), values(), page_of(larger, Side::k), page_of(larger, Side::v),
                      numbers_of(storage_, 0, length_), stream);
  }
  // This comes last since it waits for the stream, which is then done with the old memory.
  copy(device, numbers_of(larger, 0, capacity).data, numbers.data(), capacity * sizeof(int32_t),
       stream);
  return larger;
}

int64_t SequenceCache::length_after(const View& k, const View& v) const {
  const char* layout = "[tokens, kv_heads, head_dim]";
  const int64_t tokens = check_tokens("k", k, layout, format_.device).size(0);
  for (const auto& [name, view] : {std::pair{"k", &k}, {"v", &v}}) {
    check_tokens(name, *view, layout, format_.device)
        .require_shape({tokens, format_.kv_heads, format_.head_dim});
  }
  require(tokens <= kMaxCapacity - length_, "k has ", tokens, " tokens and the cache holds ",
          length_, ", but the limit is ", kMaxCapacity, " in all. Truncate the cache first.");
  return length_ + tokens;
}

MutableView SequenceCache::tokens_of(const Storage& storage, Side side, int64_t tokens) const {
  const auto& [kv_heads, head_dim, dtype, device] = format_;
  auto* data = static_cast<std::byte*>(storage.memory.get());
  return {.data = side == Side::k ? data : data + head_dim * size_of(dtype),
          .dtype = dtype,
          .device = device,
          .rank = 3,
          .shape = {tokens, kv_heads, head_dim},
          .strides = {2 * head_dim, storage.capacity * 2 * head_dim, 1}};
}

MutableView SequenceCache::page_of(const Storage& storage, Side side) const {
  return api::with_leading_axes(tokens_of(storage, side, storage.capacity), 4);
}

MutableView SequenceCache::numbers_of(const Storage& storage, int64_t first, int64_t end) const {
  auto* numbers =
      static_cast<std::byte*>(storage.memory.get()) + storage.capacity * bytes_per_token(format_);
  return MutableView::contiguous(numbers + first * sizeof(int32_t), DType::int32, {end - first},
                                 format_.device);
}

}  // namespace trunkline
