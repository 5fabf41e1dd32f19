#include "cache/page_pool.h"

#include <algorithm>
#include <functional>

namespace trunkline::cache {

void PagePool::grow(std::int64_t size) {
  const auto first = static_cast<Page>(pages_.size());
  free_.reserve(size);
  pages_.resize(size);
  for (Page page = first; page < size; ++page) make_free(page);
}

Page PagePool::take() {
  if (free_.empty()) forget(oldest_idle_);
  std::ranges::pop_heap(free_, std::greater{});
  const Page page = free_.back();
  free_.pop_back();
  hold(page);
  return page;
}

void PagePool::hold(Page page) {
  if (pages_[page].holders++ > 0) return;
  ++held_;
  if (is_remembered(page)) unlink_idle(page);
}

void PagePool::release(Page page) {
  if (--pages_[page].holders > 0) return;
  --held_;
  is_remembered(page) ? link_idle(page) : make_free(page);
}

void PagePool::forget(Page page) {
  Record& record = pages_[page];
  if (!record.entry) return;
  index_.erase(*record.entry);
  record.entry.reset();
  if (record.holders > 0) return;
  unlink_idle(page);
  make_free(page);
}

std::vector<Page> PagePool::find(Tokens tokens, std::int64_t page_size) const {
  std::vector<Page> pages;
  for (Prefix prefix = kEmptyPrefix; std::ssize(tokens) >= page_size;
       tokens = tokens.subspan(page_size)) {
    const auto entry = index_.find(key_of(prefix, tokens.first(page_size)));
    if (entry == index_.end()) break;
    pages.push_back(entry->second.page);
    prefix = entry->second.prefix;
  }
  return pages;
}

void PagePool::remember(std::span<const Page> pages, Tokens tokens, std::int64_t page_size) {
  Prefix prefix = kEmptyPrefix;
  for (const Page page : pages) {
    const Key key = key_of(prefix, tokens.first(page_size));
    tokens = tokens.subspan(page_size);
    const auto known = index_.find(key);
    prefix = known == index_.end() ? ++last_prefix_ : known->second.prefix;
    if (known != index_.end()) {
      // Two sequences computed the same tokens. An idle copy gives way to one that is in use.
      if (holders(known->second.page) > 0) continue;
      forget(known->second.page);
    }
    forget(page);
    pages_[page].entry = index_.emplace(key, Found{page, prefix}).first;
  }
}

PagePool::Key PagePool::key_of(Prefix before, Tokens tokens) {
  Key key(tokens.size() + 1, before);
  std::ranges::copy(tokens, key.begin() + 1);
  return key;
}

void PagePool::make_free(Page page) {
  free_.push_back(page);
  std::ranges::push_heap(free_, std::greater{});
}

void PagePool::link_idle(Page page) {
  pages_[page].older = newest_idle_;
  pages_[page].newer = kNone;
  (newest_idle_ == kNone ? oldest_idle_ : pages_[newest_idle_].newer) = page;
  newest_idle_ = page;
}

void PagePool::unlink_idle(Page page) {
  const Record& record = pages_[page];
  (record.older == kNone ? oldest_idle_ : pages_[record.older].newer) = record.newer;
  (record.newer == kNone ? newest_idle_ : pages_[record.newer].older) = record.older;
}

}  // namespace trunkline::cache
