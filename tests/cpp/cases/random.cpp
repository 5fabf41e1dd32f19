#include <algorithm>
#include <bit>
#include <cstdlib>

#include "cases/cases.h"

namespace trunkline::test {
namespace {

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

/// Draws each feature in turn, and adds those that it takes to the case's name.
class Mixer {
 public:
  Mixer(Dice& dice, unsigned seed)
      : dice_(dice), spec_{.name = std::to_string(seed), .seed = seed, .brief = true} {}

  Case draw() {
    draw_arrays();
    draw_batch();
    return with_options();
  }

  Case draw_small() {
    draw_arrays();
    const Cache cache = spec_.dims.cache;
    spec_.dims = {dice_.among({8, 16}), dice_.among({8, 16}), cache};
    if (cache == Cache::latent) spec_.dims.v = 256;  // a narrower one counts as separate
    if (spec_.dims.is_latent()) spec_.dims.qk = spec_.dims.v + 8;
    // Only long ranges are worth sharing at these dims.
    const int most_tokens = cache == Cache::latent ? 9 : dice_.among({3, 40, 40, 300, 2000});
    const int most_queries = dice_.among({1, 1, 3, 9});
    Requests requests(dice_.between(0, 6));
    for (Request& request : requests) {
      request.length = dice_.between(0, most_tokens);
      request.queries = dice_.between(most_queries == 1 ? 1 : 0, most_queries);
    }
    draw_tables(requests, most_queries);
    if (most_tokens > 300) spec_.page_size = dice_.among({100, 256});
    with_options();
    // Appending into a page that others read has no one right answer.
    if (spec_.keys == Keys::paged && !spec_.append) draw_pages();
    return spec_;
  }

  Case draw_training(bool is_small) {
    spec_.precision = dice_.among({kBf16, kBf16, kFp16, kFp16, kFp32});
    spec_.layout = static_cast<Layout>(dice_.between(0, static_cast<int>(Layout::odd_strides)));
    spec_.heads.kv = dice_.among({1, 1, 2});
    spec_.heads.q = spec_.heads.kv * dice_.among({1, 1, 2, 3});
    const auto dim = [&] {
      return 8 * dice_.between(1, is_small ? 2 : dice_.among({4, 8, 16, 16, 32}));
    };
    spec_.dims.qk = dim();
    spec_.dims.v = dice_.one_in(3) ? dim() : spec_.dims.qk;
    draw_sequences(is_small);
    draw_mask();
    draw_scoring();
    draw_dropout();
    return spec_;
  }

 private:
  bool takes(const char* feature, int odds) {
    if (!dice_.one_in(odds)) return false;
    spec_.name += std::string("_") + feature;
    return true;
  }

  Case with_options() {
    draw_plan();
    draw_appending();
    draw_scoring();
    draw_inference_scoring();
    draw_dropout();
    return spec_;
  }

  void draw_arrays() {
    const bool is_fp8 = takes("fp8", 3);
    spec_.precision = is_fp8 ? kFp8Precisions.at(dice_.among({0, 0, 1, 1, 2, 2, 2, 3}))
                             : kPrecisions.at(dice_.among({0, 0, 0, 0, 1, 1, 1, 1, 2, 3, 4}));
    const bool suits_a_gpu = is_fp8 && !dice_.one_in(8);
    const int step = suits_a_gpu ? 16 : 8;
    spec_.fp32_out = dice_.one_in(4);
    spec_.layout = static_cast<Layout>(
        dice_.between(0, static_cast<int>(suits_a_gpu ? Layout::reversed : Layout::odd_strides)));
    spec_.heads.kv = dice_.among({1, 1, 2, 3});
    spec_.heads.q = spec_.heads.kv * dice_.among({1, 2, 3, 4});
    const auto dim = [&] {
      return step * dice_.between(1, dice_.among({32, 64, 128, 256}) / step);
    };
    spec_.dims.qk = is_fp8 && dice_.one_in(3) ? 16 * dice_.between(5, 8) : dim();
    spec_.dims.v = dice_.one_in(3) ? dim() : spec_.dims.qk;
    if (!takes("latent", 8)) return;
    spec_.heads = dice_.among<Heads>({{1, 1}, {5, 1}, {4, 2}});
    spec_.dims = dice_.among<Dims>({{576, 512, Cache::latent},
                                    {288, 256, Cache::latent},
                                    {96, 64, Cache::rope_apart},
                                    {320, 256, Cache::rope_apart}});
  }

  void draw_batch() {
    const bool is_dear = spec_.dims.qk + spec_.dims.v > 400;
    const Requests on_trunk =
        random_forest(dice_, is_dear ? 0 : dice_.between(0, 1)) + lengths({0, -30});
    Requests requests =
        shuffled(behind(dice_.between(256, 300), on_trunk) + random_forest(dice_, 0), spec_.seed);
    const int most_queries = dice_.among({1, 1, 5, is_dear ? 5 : 24});
    for (Request& request : requests) request.queries = dice_.between(1, most_queries);
    if (dice_.one_in(4)) requests.push_back({.length = 9, .queries = 0});
    draw_tables(requests, most_queries);
  }

  void draw_tables(Requests requests, int most_queries) {
    if (takes("seqused", 4)) requests = with_unused_queries({0, 2, 1, 0, 17}, requests);
    if (takes("leftpad", 4)) {
      const int pad = dice_.between(1, 70);
      requests = with_left_pad({pad, pad, dice_.among({pad, 0, 3})}, requests);
    }
    spec_.requests = requests;

    spec_.keys = takes("dense", 4) ? Keys::dense : takes("packed", 4) ? Keys::packed : Keys::paged;
    spec_.without_lengths = spec_.keys == Keys::packed && dice_.one_in(2);
    spec_.batch_index =
        spec_.keys != Keys::packed && takes("index", spec_.keys == Keys::dense ? 2 : 4);
    spec_.csr = spec_.keys == Keys::paged && !spec_.batch_index && takes("csr", 4);
    spec_.sequences = takes("sequences", 4);
    spec_.page_size = dice_.among({1, 3, 8, 16, 16, 48, 64, 256});
    spec_.index_dtype = dice_.among({DType::int32, DType::int64});
    spec_.tables_on_host = dice_.one_in(3);
    if (!takes("padded", 5)) return;
    spec_.padded_to.requests = static_cast<int>(requests.size()) + dice_.between(0, 3);
    const int tokens = spec_.padded_to.requests * (most_queries + 17);
    if (!spec_.sequences) spec_.padded_to.query_tokens = tokens;
    spec_.plan.capacity = Capacity{spec_.padded_to.requests + dice_.between(0, 2), tokens};
  }

  /// Rows follow an earlier one for a while, and then take any of a few pages: they part, meet
  /// again and repeat themselves, as no forest does.
  void draw_pages() {
    Requests& requests = spec_.requests;
    const int pool = dice_.among({2, 5});
    for (int i = 0; i < std::ssize(requests); ++i) {
      const int columns = (requests[i].tokens_in_cache() + spec_.page_size - 1) / spec_.page_size;
      std::vector<int> pages = requests[dice_.between(0, i)].pages;
      pages.resize(std::min<std::size_t>(pages.size(), dice_.between(0, columns + 1)));
      while (std::ssize(pages) < columns) pages.push_back(dice_.between(1, pool));
      pages.resize(columns);
      requests[i].pages = pages;
    }
  }

  void draw_sequences(bool is_small) {
    const auto length = [&] {
      if (is_small) return dice_.between(0, dice_.among({3, 12, 40}));
      const int edge = dice_.among({0, 16, 32, 64, 96, 128});
      return dice_.one_in(2) ? std::max(edge + dice_.between(-1, 1), 0) : dice_.between(1, 200);
    };
    Requests& requests = spec_.requests;
    for (int count = dice_.between(1, 3); count > 0; --count) {
      const int keys = length();
      requests.push_back({.length = keys, .queries = dice_.one_in(2) ? keys : length()});
    }
    spec_.keys = takes("dense", 2) ? Keys::dense : Keys::packed;
    spec_.without_lengths = dice_.one_in(2);
    if (spec_.keys == Keys::dense && spec_.without_lengths) {
      requests.assign(requests.size(), Request(requests[0]));
    }
    // The CUDA model pays for whole tiles.
    const int width =
        static_cast<int>(std::bit_ceil<unsigned>(std::max({spec_.dims.qk, spec_.dims.v, 64})));
    int work = 0;
    for (const Request& request : requests) work += (request.queries + 64) * (request.length + 64);
    spec_.large = work * spec_.heads.q > (1 << 24) / width;
    if (takes("seqused", 4)) requests = with_unused_queries({2, 0, 70}, requests);
    if (takes("leftpad", 4)) requests = with_left_pad({dice_.between(1, 70), 3}, requests);
    spec_.sequences = takes("sequences", 2);
    spec_.index_dtype = dice_.among({DType::int32, DType::int64});
    spec_.tables_on_host = dice_.one_in(3);
  }

  void draw_mask() {
    PlanOptions& plan = spec_.plan;
    plan.causal = !dice_.one_in(3);
    if (takes("window", 3))
      plan.window = {dice_.between(0, dice_.among({20, 300})), dice_.between(-1, 5)};
    if (takes("chunk", 4)) plan.attention_chunk = dice_.among({1, 7, 64, 100, 270});
    const bool hides = plan.window.left >= 0 || plan.attention_chunk > 0;
    if (takes("sinktokens", hides ? 2 : 12)) plan.sink_tokens = dice_.among({1, 4, 16, 70, 280});
  }

  void draw_plan() {
    draw_mask();
    PlanOptions& plan = spec_.plan;
    if (takes("unpacked", 6)) plan.pack_gqa = false;
    plan.batch_invariant = takes("invariant", 4);
    if (!plan.batch_invariant && takes("splits", 3)) plan.num_splits = dice_.among({1, 2, 7});
  }

  void draw_appending() {
    if (!takes("append", 3)) return;
    for (Request& request : spec_.requests)
      request.queries = std::min(request.queries, request.length);
    Appending& append = spec_.append.emplace();
    if (dice_.one_in(4))
      append.dtype =
          dice_.among({DType::float32, DType::float16, spec_.precision.value_or(kBf16).cache});
    if (!takes("rotary", 2)) return;
    const int columns = spec_.dims.qk - (spec_.dims.is_latent() ? spec_.dims.v : 0);
    append.rotary_dim = dice_.one_in(2) ? columns : 2 * dice_.between(1, columns / 2);
    append.interleaved = dice_.one_in(2);
    if (dice_.one_in(3)) append.positions = scattered(0, 50);
    append.table_dtype = dice_.among({DType::float32, DType::bfloat16, DType::float16});
    append.q_in_place = dice_.one_in(3);
  }

  Spread spread() {
    return dice_.among({Spread::both, Spread::both, Spread::heads, Spread::requests, Spread::scalar,
                        Spread::expanded});
  }

  void draw_scale(Scale& number, PerHead& array) {
    // Nothing can be appended under a scale of 0.
    const double low = dice_.among({0.3, 0.3, -0.7, spec_.append ? 0.5 : 0});
    if (dice_.one_in(4)) return;
    if (dice_.one_in(3)) {
      number = low;
    } else {
      array = {scattered(low, 1.45), spread()};
    }
  }

  void draw_scoring() {
    Scoring& scoring = spec_.scoring;
    if (dice_.one_in(4)) spec_.run.scale = dice_.between(-5, 20) / 100.0;
    if (takes("softcap", 4)) spec_.run.softcap = dice_.among({0.5, 3.0, 50.0});
    if (takes("alibi", 4))
      scoring.alibi_slopes = {scattered(0.002, dice_.among({0.02, 0.5})), spread()};
    if (takes("sinklogits", 4)) {
      scoring.sink_logits = scattered(-2, 7);
      scoring.sink_dtype = dice_.among({DType::float32, DType::bfloat16, DType::float16});
    }
  }

  void draw_inference_scoring() {
    Scoring& scoring = spec_.scoring;
    if (takes("tree", 4)) {
      scoring.tree_mask = binary_tree;
      if (dice_.one_in(2))
        scoring.tree_mask = [](int query, int key) { return (query + key * key) % 3; };
    }
    if (!takes("scales", 3)) return;
    draw_scale(spec_.run.q_scale, scoring.q_scale);
    draw_scale(spec_.run.k_scale, scoring.k_scale);
    draw_scale(spec_.run.v_scale, scoring.v_scale);
  }

  void draw_dropout() {
    const bool is_refused = spec_.precision.value_or(kBf16).cache == kE4m3 ||
                            spec_.dims.is_latent() || spec_.scoring.v_scale.value;
    if (is_refused || !takes("dropout", 4)) return;
    spec_.run.dropout = {dice_.among({0.1, 0.5}), Dropout::Key{spec_.seed, ~spec_.seed}};
  }

  Dice& dice_;
  Case spec_;
};

}  // namespace

Case random_mix(unsigned seed) {
  Dice dice(seed);
  return Mixer(dice, seed).draw();
}

Case random_training(unsigned seed) {
  Dice dice(seed);
  return Mixer(dice, seed).draw_training(false);
}

Case small_mix(Dice& dice) { return Mixer(dice, 0).draw_small(); }
Case small_training(Dice& dice) { return Mixer(dice, 0).draw_training(true); }

Cases random_cases(Case (*draw)(unsigned seed), int count) {
  const char* setting = std::getenv("TRUNKLINE_TEST_SEEDS");
  Cases cases(setting == nullptr ? count : std::stoi(setting));
  for (unsigned seed = 0; seed < cases.size(); ++seed) cases[seed] = draw(seed);
  return cases;
}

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
    if (like.append) request.queries = std::min(request.queries, request.length);
    tokens += request.queries;
    if (like.seqused_q) {
      request.unused_queries = dice.between(0, request.queries / 2);
      request.queries -= request.unused_queries;
    }
    if (like.left_pad) {
      request.left_pad =
          std::min(dice.among({0, 5, 5, 5}), std::max(request.length - request.queries, 0));
      request.length -= request.left_pad;
    }
    pages += columns;
    like.requests.push_back(request);
    if (std::ssize(like.requests) == room.requests) break;
  }
  return like;
}

}  // namespace trunkline::test
