#include <algorithm>
#include <initializer_list>
#include <random>

#include "cases.h"

namespace trunkline::test {
namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  bool one_in(int odds) { return between(1, odds) == 1; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 random_;
};

Requests random_forest(Dice& dice, int depth) {
  Requests forest;
  for (int count = dice.between(1, 3); count > 0; --count) {
    if (depth == 0 || dice.one_in(3)) {
      forest = forest + lengths({dice.between(0, dice.among({3, 90}))});
    } else {
      const int tokens = dice.between(1, dice.among({20, 200}));
      forest = forest + behind(tokens, random_forest(dice, depth - 1));
    }
  }
  return forest;
}

void draw_latent(Dice& dice, Case& spec) {
  spec.heads = dice.among<Heads>({{1, 1}, {5, 1}, {9, 1}, {16, 1}, {6, 2}});
  spec.dims.v = dice.among({512, 256, 256, 8 * dice.between(33, 64)});
  spec.dims.qk = spec.dims.v + dice.among({64, 64, 32, spec.dims.v > 256 ? 0 : 8});
  spec.dims.cache = dice.one_in(3) ? Cache::rope_apart : Cache::latent;
  spec.rope_layout = dice.among({spec.layout, Layout::token_major, Layout::gapped});
}

}  // namespace

Case random_case(unsigned seed) {
  constexpr int kTrunkTokens = 512;  // long enough that any cost model shares it in decode
  Dice dice(seed);
  Case spec{.name = std::to_string(seed), .seed = seed};
  // A latent's rows are dear on the CUDA model, so it gets a small forest and few queries.
  const bool is_latent = seed % 6 == 5;

  const Requests on_trunk =
      random_forest(dice, dice.between(0, is_latent ? 1 : 4)) + lengths({1, 30, -40});
  const int trunk_tokens = kTrunkTokens + dice.between(0, 60);
  const Requests others = random_forest(dice, dice.between(0, is_latent ? 0 : 2));
  spec.requests = shuffled(behind(trunk_tokens, on_trunk) + others, seed);
  const int most_queries = dice.among({1, 1, 4, is_latent ? 2 : 12});
  for (Request& request : spec.requests) request.queries = dice.between(1, most_queries);
  if (dice.one_in(4)) spec.requests.push_back({.length = 9, .queries = 0});

  spec.heads.kv = dice.among({1, 1, 2, 3, 4, 5});
  spec.heads.q = spec.heads.kv * dice.among({1, 1, 2, 3, 4, 7});
  spec.dims.qk = 8 * dice.between(1, dice.among({8, 8, 32}));
  spec.dims.v = dice.one_in(3) ? 8 * dice.between(1, 32) : spec.dims.qk;
  spec.page_size = dice.among({1, 2, 3, 8, 16, 16, 48, 64, 100, 256, 512});

  spec.plan.causal = !dice.one_in(4);
  if (dice.one_in(3)) spec.plan.window = {dice.between(0, 700), dice.between(-1, 5)};
  spec.plan.num_splits = dice.among({0, 0, 0, 1, 2, 7});
  if (dice.one_in(4)) spec.run.scale = dice.between(1, 30) / 100.0;

  spec.precision = kPrecisions.at(dice.among({0, 0, 0, 1, 1, 1, 2, 3, 4}));
  spec.fp32_out = dice.one_in(4);
  spec.layout = static_cast<Layout>(dice.between(0, static_cast<int>(Layout::odd_strides)));
  spec.index_dtype = dice.among({DType::int32, DType::int64});
  spec.tables_on_host = dice.one_in(3);
  spec.csr = dice.one_in(4);
  if (is_latent) draw_latent(dice, spec);
  spec.plan.batch_invariant = spec.plan.num_splits == 0 && dice.one_in(3);
  if (dice.one_in(5)) {
    spec.padded_to = {.requests = static_cast<int>(spec.requests.size()) + dice.between(0, 3)};
    spec.padded_to.query_tokens = spec.padded_to.requests * most_queries + dice.between(0, 3);
    spec.plan.capacity = Capacity{spec.padded_to.requests + 2, spec.padded_to.query_tokens};
  }

  // An invariant plan shares only whole chunks, which a window may leave none of.
  const bool sees_trunk = spec.plan.window.left < 0 || spec.plan.window.left >= kTrunkTokens;
  spec.must_find = spec.plan.batch_invariant ? spec.plan.window.left < 0 : sees_trunk;
  // A request of many rows is bound by arithmetic already, and a planner may rightly leave it be.
  spec.must_share = spec.must_find && most_queries * spec.heads.q / spec.heads.kv <= 8;
  return spec;
}

Case random_step(Case like, unsigned seed) {
  Dice dice(seed);
  const Padding& room = like.padded_to;
  Requests offered = lengths({dice.between(0, room.table_width * like.page_size)});
  for (int trees = dice.between(0, 3); trees > 0; --trees) {
    const int trunk_tokens = dice.among({0, 256, 600});
    offered = offered + behind(trunk_tokens, random_forest(dice, dice.between(0, 3)));
  }
  offered = shuffled(offered + copies(dice.between(0, 3), 0), seed);

  like.seed = seed;
  like.requests.clear();
  const int most_queries = dice.among({1, 3, 40});
  int tokens = 0;
  int pages = 1;
  for (Request& request : offered) {
    if (room.query_tokens > 0) {
      request.queries = std::min(dice.between(0, most_queries), room.query_tokens - tokens);
    }
    const int columns = (request.length + like.page_size - 1) / like.page_size;
    if (columns > room.table_width || pages + columns > room.pages) continue;
    tokens += request.queries;
    pages += columns;
    like.requests.push_back(request);
    if (std::ssize(like.requests) == room.requests) break;
  }
  return like;
}

}  // namespace trunkline::test
