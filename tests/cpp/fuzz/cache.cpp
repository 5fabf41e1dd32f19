#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "fuzz/mistakes.h"
#include "fuzz/trials.h"
#include "trunkline/paged_cache.h"

namespace trunkline::test {
namespace {

using std::int64_t;
using Numbers = std::vector<int64_t>;

constexpr int kDim = 8;

/// As in a model, each token's K and V depend on all tokens up to it.
std::vector<float> values_of(const Numbers& tokens) {
  std::vector<float> values;
  int64_t hash = 0;
  for (const int64_t token : tokens) values.push_back(hash = (hash * 31 + token + 1) % 251);
  return values;
}

View rows_of(const std::vector<float>& rows) {
  return View::contiguous(rows.data(), DType::float32, {std::ssize(rows) / kDim, 1, kDim});
}

/// A cache, and the tokens that each of its sequences should hold.
class Mirror {
 public:
  Mirror(Dice& dice, PagedCache cache) : dice_(dice), cache_(std::move(cache)) {}

  /// Returns whether it was refused.
  bool call() {
    lists_before_ = lists_;
    is_valid_ = true;
    bool is_full = false;
    const auto operation = dice_.among({&Mirror::add, &Mirror::fork, &Mirror::append, &Mirror::step,
                                        &Mirror::step, &Mirror::remember, &Mirror::reorder,
                                        &Mirror::truncate, &Mirror::free, &Mirror::resize});
    const bool refused = is_refused([&] {
      try {
        (this->*operation)();
      } catch (const CacheFull&) {
        is_full = true;
      }
    });
    expect(refused != is_valid_, refused ? "refused a valid call" : "accepted an invalid call");
    if (refused || is_full) lists_ = lists_before_;
    compare();
    return refused;
  }

 private:
  void add() {
    Numbers tokens = draw_tokens(dice_.below(12));
    if (!remembered_.empty() && !dice_.one_in(4)) {
      const Numbers& known = remembered_[dice_.below(std::ssize(remembered_))];
      tokens.insert(tokens.begin(), known.begin(), known.end());
    }
    const int64_t added = cache_.add(tokens);
    expect(cache_.length(added) <= std::ssize(tokens), "found more tokens than were given");
    tokens.resize(cache_.length(added));
    lists_[added] = tokens;
  }

  void fork() {
    const int64_t parent = draw_sequence();
    Numbers tokens = lists_[parent];
    const int64_t length = draw_up_to(std::ssize(tokens));
    const int64_t child = cache_.fork(parent, length);
    if (is_valid_) tokens.resize(length);
    lists_[child] = tokens;
  }

  void append() {
    const int64_t sequence = draw_sequence();
    std::vector<float> rows;
    lengthen(sequence, dice_.below(9), rows);
    cache_.append(sequence, rows_of(rows), rows_of(rows));
  }

  /// With q = 0, attention gives the mean of the values so far.
  void step() {
    const Numbers sequences = draw_sequences();
    Numbers counts;
    std::vector<float> rows;
    std::vector<double> means;
    for (const int64_t sequence : sequences) {
      const std::size_t first = lists_[sequence].size();
      counts.push_back(draw_up_to(5));
      if (is_valid_) lengthen(sequence, counts.back(), rows);
      double sum = 0;
      std::size_t seen = 0;
      for (const float value : values_of(lists_[sequence])) {
        sum += value;
        if (++seen > first) means.push_back(sum / static_cast<double>(seen));
      }
    }
    const PagedCache::Step step = cache_.extend(sequences, counts);
    if (!is_valid_) return;
    const std::vector<float> q(rows.size());
    const Array out(DType::float32, {std::ssize(means), 1, kDim});
    paged_attention({rows_of(q),
                     cache_.k_cache(),
                     cache_.v_cache(),
                     {},
                     Inputs::Appended{rows_of(rows), rows_of(rows)}},
                    step.batch(), {out.on({})});
    for (int64_t i = 0; i < std::ssize(means); ++i) {
      expect(std::abs(out.get({i}) - means[i]) < 1e-3, "attention over a step is wrong");
    }
  }

  void remember() {
    const int64_t sequence = draw_sequence();
    Numbers tokens = lists_[sequence];
    const int count = dice_.between(0, static_cast<int>(tokens.size()) + 1);
    is_valid_ &= count <= std::ssize(tokens);
    tokens.resize(count);
    cache_.remember(sequence, tokens);
    remembered_.push_back(tokens);
    const int64_t found = cache_.add(tokens);
    expect(cache_.length(found) == count - count % page_size(), "did not find what it was told");
    cache_.free(found);
  }

  void reorder() {
    const Numbers sequences = draw_sequences();
    Numbers sources(sequences.size());
    for (int64_t& source : sources) source = draw_up_to(std::ssize(sequences) - 1);
    cache_.reorder(sequences, sources);
    for (std::size_t i = 0; i < sequences.size() && is_valid_; ++i) {
      lists_[sequences[i]] = lists_before_[sequences[sources[i]]];
    }
  }

  void truncate() {
    const int64_t sequence = draw_sequence();
    const int64_t length = draw_up_to(std::ssize(lists_[sequence]));
    cache_.truncate(sequence, length);
    if (is_valid_) lists_[sequence].resize(length);
  }

  void free() {
    const int64_t sequence = draw_sequence();
    cache_.free(sequence);
    lists_.erase(sequence);
  }

  void resize() {
    if (dice_.one_in(3)) return cache_.forget();
    cache_.reserve(draw_up_to(cache_.pages() + 3));
  }

  void compare() {
    std::set<int64_t> pages;
    for (const auto& [sequence, tokens] : lists_) {
      expect(cache_.length(sequence) == std::ssize(tokens), "a sequence has another length");
      const auto table = cache_.extend(Numbers{sequence}, Numbers{0}).block_table;
      pages.insert(table.begin(), table.end());
      const std::vector<float> values = values_of(tokens);
      for (const View view : {cache_.k_cache(), cache_.v_cache()}) {
        for (int64_t i = 0; i < std::ssize(values); ++i) {
          const int64_t offset =
              table.at(i / page_size()) * view.strides[0] + i % page_size() * view.strides[1];
          if (static_cast<const float*>(view.data)[offset] != values[i])
            throw Finding("a token was lost");
        }
      }
    }
    expect(cache_.used_pages() == std::ssize(pages), "used_pages is not what the tables hold");
  }

  void lengthen(int64_t sequence, int64_t count, std::vector<float>& rows) {
    Numbers& tokens = lists_[sequence];
    for (const int64_t token : draw_tokens(count)) {
      tokens.push_back(token);
      rows.insert(rows.end(), kDim, values_of(tokens).back());
    }
  }

  /// Of so few kinds that sequences agree by chance.
  Numbers draw_tokens(int64_t count) {
    Numbers tokens(count);
    const int bits = dice_.below(256);
    for (int64_t i = 0; i < count; ++i) tokens[i] = bits >> i % 8 & 1;
    return tokens;
  }

  /// Or, now and then, a number that makes the call invalid.
  int64_t draw_up_to(int64_t most) {
    if (!dice_.one_in(20)) return dice_.below(most + 1);
    is_valid_ = false;
    return wild_number(dice_);
  }

  int64_t draw_sequence() {
    if (!lists_before_.empty() && !dice_.one_in(20)) {
      return std::next(lists_before_.begin(), dice_.below(std::ssize(lists_before_)))->first;
    }
    const int64_t any = dice_.one_in(2) ? wild_number(dice_) : dice_.below(9);
    is_valid_ &= lists_before_.contains(any);
    return any;
  }

  Numbers draw_sequences() {
    Numbers sequences;
    for (int count = dice_.below(5); count > 0; --count) {
      const int64_t sequence = draw_sequence();
      const bool is_repeated = std::ranges::count(sequences, sequence) > 0;
      if (is_repeated && !dice_.one_in(10)) continue;
      is_valid_ &= !is_repeated;
      sequences.push_back(sequence);
    }
    return sequences;
  }

  int64_t page_size() const { return cache_.format().page_size; }

  Dice& dice_;
  PagedCache cache_;
  std::map<int64_t, Numbers> lists_;
  std::map<int64_t, Numbers> lists_before_;
  std::vector<Numbers> remembered_;
  bool is_valid_ = true;
};

}  // namespace

bool try_cache(Dice& dice) {
  PagedCache::Format format{
      .kv_heads = 1, .head_dim = kDim, .page_size = dice.between(1, 5), .dtype = DType::float32};
  int64_t pages = dice.between(1, 24);
  if (dice.one_in(10)) {
    *dice.among({&format.layers, &format.kv_heads, &format.head_dim, &format.v_dim.emplace(kDim),
                 &format.page_size, &pages}) = wild_number(dice);
    expect(is_refused([&] { return PagedCache(format, pages).pages(); }), "accepted a wild format");
    return true;
  }
  Mirror mirror(dice, PagedCache(format, pages));
  for (int calls = dice.below(80); calls > 0; --calls) mirror.call();
  return mirror.call();
}

}  // namespace trunkline::test
