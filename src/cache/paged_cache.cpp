#include "trunkline/paged_cache.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "api/appending.h"
#include "cache/format.h"
#include "cache/page_pool.h"
#include "cache/page_store.h"

namespace trunkline {
namespace {

using cache::Page;

struct Table {
  std::vector<Page> pages;
  int64_t length = 0;
};

View vector_view(const auto& values, DType dtype) {
  return View::contiguous(values.data(), dtype, {std::ssize(values)});
}

/// One layer of [layers, tokens, kv_heads, dim].
View layer_of(const View& view, int64_t layer) {
  const int64_t bytes = layer * view.strides[0] * size_of(view.dtype);
  return {.data = view.data == nullptr ? nullptr : static_cast<const std::byte*>(view.data) + bytes,
          .dtype = view.dtype,
          .device = view.device,
          .rank = 3,
          .shape = {view.shape[1], view.shape[2], view.shape[3]},
          .strides = {view.strides[1], view.strides[2], view.strides[3]}};
}

}  // namespace

struct PagedCache::State {
  cache::PageStore store;
  cache::PagePool pool{};
  std::unordered_map<Sequence, Table> tables{};
  Sequence next_sequence = 0;
  /// The slots and positions of `append`, on the cache's device.
  std::shared_ptr<void> places{};
  int64_t places_room = 0;

  int64_t page_size() const { return store.format().page_size; }
  int64_t pages_for(int64_t length) const { return ceil_div(length, page_size()); }

  Table& table_of(Sequence sequence) {
    const auto found = tables.find(sequence);
    require(found != tables.end(), "sequence ", sequence,
            sequence >= 0 && sequence < next_sequence ? " has been freed" : " is not of this cache",
            ". Give one from add or fork.");
    return found->second;
  }

  std::vector<Table*> distinct_tables(std::span<const Sequence> sequences) {
    std::vector<Sequence> sorted(sequences.begin(), sequences.end());
    std::ranges::sort(sorted);
    const auto twice = std::ranges::adjacent_find(sorted);
    if (twice != sorted.end()) fail("sequences has ", *twice, " twice. Fork it for a second use.");
    std::vector<Table*> found;
    found.reserve(sequences.size());
    for (const Sequence sequence : sequences) found.push_back(&table_of(sequence));
    return found;
  }

  void hold(const Table& table) {
    for (const Page page : table.pages) pool.hold(page);
  }

  Sequence insert(Table table) {
    hold(tables.emplace(next_sequence, std::move(table)).first->second);
    return next_sequence++;
  }

  /// From the end, so that a prefix stays remembered for longer than what follows it.
  void shorten(Table& table, int64_t length) {
    for (; std::ssize(table.pages) > pages_for(length); table.pages.pop_back()) {
      pool.release(table.pages.back());
    }
    table.length = length;
  }

  bool writes_into_last_page(const Table& table, int64_t count) const {
    return count > 0 && table.length % page_size() != 0;
  }

  /// Of those who write into a shared page, the last may keep it if nobody else is left.
  int64_t pages_needed(std::span<Table* const> extended, std::span<const int64_t> counts) const {
    std::unordered_map<Page, int64_t> writers;
    int64_t needed = 0;
    for (size_t i = 0; i < extended.size(); ++i) {
      const Table& table = *extended[i];
      needed += pages_for(table.length + counts[i]) - std::ssize(table.pages);
      if (!writes_into_last_page(table, counts[i])) continue;
      const Page last = table.pages.back();
      if (pool.holders(last) > 1 && ++writers[last] < pool.holders(last)) ++needed;
    }
    return needed;
  }

  /// Makes the last page the table's own. One that is only remembered is copied if there is a page
  /// to spare, and else forgotten.
  void own_last_page(Table& table, int64_t& spare, std::vector<PageMove>& moves,
                     std::vector<Page>& to_release) {
    Page& last = table.pages.back();
    const bool is_shared = pool.holders(last) > 1;
    if (!is_shared && (!pool.is_remembered(last) || spare == 0)) return pool.forget(last);
    moves.push_back({last, pool.take()});
    if (is_shared) {
      pool.release(last);
    } else {
      --spare;
      to_release.push_back(last);  // only after the copy, or it might be taken as a target
    }
    last = moves.back().to;
  }

  /// With all the memory that it will need.
  Step empty_step(std::span<Table* const> extended, std::span<const int64_t> counts) const {
    Step step;
    step.cu_seqlens_q.push_back(0);
    for (size_t i = 0; i < extended.size(); ++i) {
      const int64_t length = extended[i]->length + counts[i];
      step.max_pages = std::max(step.max_pages, pages_for(length));
      step.seq_lens.push_back(static_cast<int32_t>(length));
      step.cu_seqlens_q.push_back(static_cast<int32_t>(step.cu_seqlens_q.back() + counts[i]));
    }
    step.block_table.assign(extended.size() * step.max_pages, -1);
    step.slots.reserve(step.cu_seqlens_q.back());
    step.positions.reserve(step.cu_seqlens_q.back());
    return step;
  }
};

Batch PagedCache::Step::batch() const {
  return {.block_table =
              View::contiguous(block_table.data(), DType::int32, {std::ssize(seq_lens), max_pages}),
          .seq_lens = vector_view(seq_lens, DType::int32),
          .cu_seqlens_q = vector_view(cu_seqlens_q, DType::int32)};
}

PagedCache::PagedCache(const Format& format, int64_t pages)
    : state_(new State{cache::PageStore(format, pages)}) {
  state_->pool.grow(pages);
}

PagedCache::PagedCache(PagedCache&&) noexcept = default;
PagedCache& PagedCache::operator=(PagedCache&&) noexcept = default;
PagedCache::~PagedCache() = default;

PagedCache::Sequence PagedCache::add(Tokens tokens) {
  std::vector<Page> pages = state_->pool.find(tokens, state_->page_size());
  const int64_t length = std::ssize(pages) * state_->page_size();
  return state_->insert({std::move(pages), length});
}

PagedCache::Sequence PagedCache::fork(Sequence sequence, std::optional<int64_t> length) {
  const Table& parent = state_->table_of(sequence);
  const int64_t kept = length.value_or(parent.length);
  cache::check_kept_length(kept, parent.length);
  const auto first = parent.pages.begin();
  return state_->insert({{first, first + state_->pages_for(kept)}, kept});
}

PagedCache::Step PagedCache::extend(std::span<const Sequence> sequences,
                                    std::span<const int64_t> counts, Stream stream) {
  State& state = *state_;
  require(counts.size() == sequences.size(), "counts has ", counts.size(),
          " entries, but there are ", sequences.size(), " sequences. Give one for each.");
  const std::vector<Table*> extended = state.distinct_tables(sequences);
  int64_t total = 0;
  for (size_t i = 0; i < extended.size(); ++i) {
    const int64_t most = kMaxLength - std::max(total, extended[i]->length);
    require(counts[i] >= 0 && counts[i] <= most, "counts[", i, "] is ", counts[i], ". Give 0 to ",
            most, ": a sequence and a step each hold at most ", kMaxLength, " tokens.");
    total += counts[i];
  }
  cache::refuse_capture(format().device, stream);
  const int64_t needed = state.pages_needed(extended, counts);
  int64_t spare = pages() - used_pages() - needed;
  require<CacheFull>(spare >= 0, "the cache has ", spare + needed, " of its ", pages(),
                     " pages left, but the new tokens need ", needed,
                     ". Free a sequence, or reserve more pages.");

  // All allocation comes before the first change.
  Step step = state.empty_step(extended, counts);
  std::vector<PageMove> moves;
  std::vector<Page> to_release;
  moves.reserve(extended.size());
  to_release.reserve(extended.size());
  for (size_t i = 0; i < extended.size(); ++i) {
    const auto count = static_cast<size_t>(state.pages_for(step.seq_lens[i]));
    if (count > extended[i]->pages.capacity()) extended[i]->pages.reserve(count + count / 2);
  }

  const int64_t page_size = state.page_size();
  for (size_t i = 0; i < extended.size(); ++i) {
    Table& table = *extended[i];
    if (state.writes_into_last_page(table, counts[i])) {
      state.own_last_page(table, spare, moves, to_release);
    }
    for (; table.length < step.seq_lens[i]; ++table.length) {
      const int64_t offset = table.length % page_size;
      if (offset == 0) table.pages.push_back(state.pool.take());
      step.slots.push_back(table.pages.back() * page_size + offset);
      step.positions.push_back(table.length);
    }
    std::ranges::copy(table.pages, step.block_table.data() + i * step.max_pages);
  }
  for (const Page page : to_release) state.pool.release(page);
  state.store.copy_from(state.store, moves, stream);
  return step;
}

void PagedCache::append(Sequence sequence, const View& k, const View& v,
                        const AppendOptions& options, Stream stream) {
  State& state = *state_;
  const Format& format = this->format();
  const int64_t first = length(sequence);
  const auto with_layers = [&](const char* name, const View& view) {
    const View all = format.layers == 1 && view.rank == 3 ? api::with_leading_axes(view, 4) : view;
    const api::Argument checked(name, all, 4, "[layers, tokens, kv_heads, dim]");
    checked.require_device(format.device, "the cache");
    require(checked.size(0) == format.layers, name, " has ", checked.size(0),
            " layers, but the cache has ", format.layers, ". Give the tokens of every layer.");
    return all;
  };
  const View keys = with_layers("k", k);
  const View values = with_layers("v", v);
  const int64_t tokens = keys.shape[1];
  require(tokens <= kMaxLength - first, "k has ", tokens, " tokens and the sequence holds ", first,
          ", but the limit is ", kMaxLength, " in all. Truncate the sequence first.");
  cache::refuse_capture(format.device, stream);

  if (tokens > state.places_room) {
    state.places = allocate(format.device, 2 * tokens * sizeof(int64_t));
    state.places_room = tokens;
  }
  auto* slots = static_cast<int64_t*>(state.places.get());
  int64_t* positions = slots + tokens;
  const auto on_device = [&](const int64_t* data) {
    return View::contiguous(data, DType::int64, {tokens}, format.device);
  };
  AppendOptions placed = options;
  if (placed.rotary && !placed.rotary->positions) {
    std::vector<int64_t> on_host(tokens);
    std::iota(on_host.begin(), on_host.end(), first);
    copy(format.device, positions, on_host.data(), tokens * sizeof(int64_t), stream);
    placed.rotary->positions = on_device(positions);
  }
  const auto for_each_layer = [&](auto visit) {
    for (int64_t layer = 0; layer < format.layers; ++layer) {
      visit(layer_of(keys, layer), layer_of(values, layer), k_cache(layer), v_cache(layer),
            on_device(slots), placed);
    }
  };

  // Extending may forget pages, so whatever can be refused is refused before. Any slot will do.
  if (format.device.is_cpu()) std::fill_n(slots, tokens, 0);
  for_each_layer([&](const auto&... arguments) {
    const AppendProblem problem = api::check_append(arguments...);
    if (format.device.is_cpu() && tokens > 0) api::check_places(problem);
  });
  const Step step = extend({&sequence, 1}, {&tokens, 1}, stream);
  copy(format.device, slots, step.slots.data(), tokens * sizeof(int64_t), stream);
  for_each_layer([&](const auto&... arguments) { trunkline::append(arguments..., stream); });
}

void PagedCache::remember(Sequence sequence, Tokens tokens) {
  const Table& table = state_->table_of(sequence);
  require(std::ssize(tokens) <= table.length, "tokens has ", tokens.size(),
          " entries, but the sequence holds ", table.length,
          ". Give only those whose K and V are in the cache.");
  const auto full_pages = std::span(table.pages).first(tokens.size() / state_->page_size());
  state_->pool.remember(full_pages, tokens, state_->page_size());
}

void PagedCache::forget() {
  for (Page page = 0; page < pages(); ++page) state_->pool.forget(page);
}

void PagedCache::reorder(std::span<const Sequence> sequences, std::span<const int64_t> sources) {
  require(sources.size() == sequences.size(), "sources has ", sources.size(),
          " entries, but there are ", sequences.size(), " sequences. Give one for each.");
  const std::vector<Table*> tables = state_->distinct_tables(sequences);
  std::vector<std::pair<Table*, Table>> changes;
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    require(sources[i] >= 0 && sources[i] < std::ssize(tables), "sources[", i, "] is ", sources[i],
            ". Give a place in sequences, from 0 to ", tables.size() - 1, ".");
    if (sources[i] != i) changes.emplace_back(tables[i], *tables[sources[i]]);
  }
  for (const auto& [old, replacement] : changes) state_->hold(replacement);
  for (auto& [old, replacement] : changes) {
    state_->shorten(*old, 0);
    *old = std::move(replacement);
  }
}

void PagedCache::truncate(Sequence sequence, int64_t length) {
  Table& table = state_->table_of(sequence);
  cache::check_kept_length(length, table.length);
  state_->shorten(table, length);
}

void PagedCache::free(Sequence sequence) {
  state_->shorten(state_->table_of(sequence), 0);
  state_->tables.erase(sequence);
}

void PagedCache::reserve(int64_t pages, Stream stream) {
  require(pages >= 0, "pages is ", pages, ". Give the number that the cache is to have in all.");
  if (pages <= this->pages()) return;
  State& state = *state_;
  cache::refuse_capture(format().device, stream);
  cache::PageStore larger(format(), pages);
  std::vector<PageMove> moves;
  for (Page page = 0; page < this->pages(); ++page) {
    if (state.pool.holders(page) > 0 || state.pool.is_remembered(page))
      moves.push_back({page, page});
  }
  larger.copy_from(state.store, moves, stream);
  // A copy to the host waits for the stream, which is then done with the old memory.
  std::byte byte{};
  copy(format().device, &byte, larger.memory().get(), 1, stream);
  state.pool.grow(pages);
  state.store = std::move(larger);
}

const PagedCache::Format& PagedCache::format() const { return state_->store.format(); }
int64_t PagedCache::length(Sequence sequence) const { return state_->table_of(sequence).length; }
int64_t PagedCache::pages() const { return state_->pool.size(); }
int64_t PagedCache::used_pages() const { return state_->pool.held(); }
int64_t PagedCache::page_bytes() const { return state_->store.page_bytes(); }
MutableView PagedCache::k_cache(int64_t layer) const { return state_->store.k_cache(layer); }
MutableView PagedCache::v_cache(int64_t layer) const { return state_->store.v_cache(layer); }
std::shared_ptr<void> PagedCache::memory() const { return state_->store.memory(); }

}  // namespace trunkline
