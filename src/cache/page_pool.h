// Which pages are held, which are free, and which can be found again by their tokens.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace trunkline::cache {

using Page = std::int32_t;

/// A remembered page that nobody holds is idle: it can still be found, and it is taken when no page
/// is free, the longest idle first.
class PagePool {
 public:
  using Tokens = std::span<const std::int64_t>;

  std::int64_t size() const { return static_cast<std::int64_t>(pages_.size()); }
  std::int64_t held() const { return held_; }
  std::int64_t holders(Page page) const { return pages_[page].holders; }
  bool is_remembered(Page page) const { return pages_[page].entry.has_value(); }

  void grow(std::int64_t size);

  // These four allocate nothing, so a caller that has counted the pages cannot fail halfway.

  /// There must be a page that is not held.
  Page take();
  void hold(Page page);
  void release(Page page);
  void forget(Page page);

  /// The pages of the longest remembered prefix.
  std::vector<Page> find(Tokens tokens, std::int64_t page_size) const;

  /// `pages` are held, and hold `tokens`.
  void remember(std::span<const Page> pages, Tokens tokens, std::int64_t page_size);

 private:
  /// Stands for all the tokens up to the end of some page. Numbers are never reused, so what
  /// followed a forgotten page cannot be mistaken for what follows that page's next contents.
  using Prefix = std::int64_t;
  static constexpr Prefix kEmptyPrefix = 0;

  /// The prefix before a page, then its tokens. They are compared in full: a hash could collide.
  using Key = std::vector<std::int64_t>;
  struct Found {
    Page page;
    Prefix prefix;
  };
  using Index = std::map<Key, Found>;

  static constexpr Page kNone = -1;
  struct Record {
    std::int64_t holders = 0;
    std::optional<Index::iterator> entry;
    Page older = kNone;  ///< among the idle
    Page newer = kNone;
  };

  static Key key_of(Prefix before, Tokens tokens);
  void make_free(Page page);
  void link_idle(Page page);
  void unlink_idle(Page page);

  std::vector<Record> pages_;
  std::vector<Page> free_;  ///< a heap with the lowest on top
  Page oldest_idle_ = kNone;
  Page newest_idle_ = kNone;
  std::int64_t held_ = 0;
  Index index_;
  Prefix last_prefix_ = kEmptyPrefix;
};

}  // namespace trunkline::cache
