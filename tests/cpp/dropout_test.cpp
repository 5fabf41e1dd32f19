// Dropout's mask. The cases of the group `dropout` check each forward loop against it.
#include "support/dropout.h"

#include <cmath>

#include "call.h"
#include "cases/cases.h"

namespace trunkline::test {
namespace {

TEST(Philox, GivesThePublishedVectors) {
  EXPECT_EQ(philox({}, {}, 7), (Counter{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
  EXPECT_EQ(philox({}, {}, 10), (Counter{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}, 10),
            (Counter{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

constexpr int kKeys = 128;
constexpr int kQueries = 32;
constexpr double kProbability = 0.25;

/// With q = 0 and V the identity, the output is the mask times a constant.
Scenario showing_its_mask(Dropout::Key key) {
  Scenario scenario({.requests = with_queries({kQueries}, copies(2, kKeys)),
                     .heads = {2, 1},
                     .dims = {16, kKeys},
                     .plan = {.causal = false},
                     .run = {.dropout = {kProbability, key}},
                     .keys = Keys::dense,
                     .without_lengths = true,
                     .sequences = true,
                     .precision = kFp16,
                     .data = {.q = always(0), .v = always(0)}});
  for (int i = 0; i < 2 * kKeys; ++i) scenario.v_cache.set({i / kKeys, i % kKeys, 0, i % kKeys}, 1);
  return scenario;
}

/// As [request, query, head, key].
std::vector<bool> mask_in(const Result& result) {
  const float kept = round_to(DType::float16, 1 / (kKeys * (1 - kProbability)));
  std::vector<bool> mask;
  int others = 0;
  for (const float x : result.out.values()) {
    mask.push_back(x == kept);
    others += x != kept && x != 0 ? 1 : 0;
  }
  EXPECT_EQ(others, 0);
  return mask;
}

/// Whether `event` is within 4.5 standard deviations of its probability, over so many trials.
template <class Event>
testing::AssertionResult happens_at(double probability, std::size_t trials, Event event) {
  double rate = 0;
  for (std::size_t i = 0; i < trials; ++i) rate += event(i) ? 1.0 / trials : 0;
  const double deviation = std::sqrt(probability * (1 - probability) / trials);
  return testing::AssertionResult(std::abs(rate - probability) < 4.5 * deviation)
         << "the rate is " << rate << ", not " << probability;
}

ON_EVERY_KERNEL(Dropping);

TEST_P(Dropping, HasItsRateAndTreatsEachWeightOnItsOwn) {
  const auto draw = [](Dropout::Key key) { return mask_in(showing_its_mask(key).run(device())); };
  const std::vector<bool> mask = draw({7, 0});
  EXPECT_TRUE(happens_at(kProbability, mask.size(), [&](std::size_t i) { return !mask[i]; }));

  const auto expect_independent = [&](const std::vector<bool>& other, std::size_t shift) {
    EXPECT_TRUE(happens_at(kProbability * kProbability, mask.size() - shift,
                           [&](std::size_t i) { return !mask[i] && !other[i + shift]; }))
        << "shifted by " << shift;
  };
  // Keys of one word, of one draw and of two; then heads, queries and requests.
  for (const int shift : {1, 2, 8, kKeys, 2 * kKeys, 2 * kKeys * kQueries}) {
    expect_independent(mask, shift);
  }
  for (const Dropout::Key key : {Dropout::Key{7, 1}, {8, 0}, {7 + (std::uint64_t{1} << 32), 0}}) {
    expect_independent(draw(key), 0);
  }
}

TEST_P(Dropping, AGraphReadsItsKeyAtEachReplay) {
  const Scenario scenario = showing_its_mask({});
  BackwardCall backward({scenario, scenario.run(device())}, device());
  const Result& result = backward.training.forward;
  const Outputs outputs = result.on(device());
  const Array stored(DType::int64, {2}, Layout::gapped);
  backward.run.dropout.key = View(stored.on(device()));
  const auto queue = GetParam().new_queue();
  backward.stream = queue->stream();
  const Calls replay = queue->capture([&] {
    paged_attention(backward.inputs, {}, outputs, backward.plan, backward.run, backward.stream);
    backward();
  });

  std::vector<std::vector<bool>> masks;
  for (const auto [seed, offset] : {std::array{-5, 4}, {-5, 8}, {-5, 4}}) {
    stored.set({0}, seed);
    stored.set({1}, offset);
    stored.on(device());
    replay();
    queue->wait();
    result.fetch();
    masks.push_back(mask_in(result));
    Training& training = backward.training;
    training.scenario.spec.run.dropout.key =
        Dropout::Key{static_cast<std::uint64_t>(seed), static_cast<std::uint64_t>(offset)};
    EXPECT_TRUE(matches_reference(training.scenario, result));
    EXPECT_TRUE(matches_reference(training, backward.derived.fetch(), device()));
  }
  EXPECT_TRUE(masks[1] != masks[0]);
  EXPECT_TRUE(masks[2] == masks[0]);
}

void use_key(Call& call, DType dtype, std::int64_t size, Device device) {
  call.run.dropout = {0.5, View::contiguous(call.inputs.q.data, dtype, {size}, device)};
}

TEST_P(Dropping, IsRefusedByName) {
  constexpr Mistake kMistakes[] = {
      {"of 1", "dropout", [](Call& c) { c.run.dropout.probability = 1; }},
      {"negative", "dropout", [](Call& c) { c.run.dropout.probability = -0.1; }},
      {"NaN", "dropout", [](Call& c) { c.run.dropout.probability = NAN; }},
      {"int32", "dropout_key", [](Call& c) { use_key(c, DType::int32, 2, c.device); }},
      {"of three words", "dropout_key", [](Call& c) { use_key(c, DType::int64, 3, c.device); }},
      {"elsewhere", "dropout_key", [](Call& c) { use_key(c, DType::int64, 2, c.elsewhere); }},
  };
  for (const Mistake& mistake : kMistakes) expect_rejected(mistake, Call(device(), {2, 1}, {16}));

  const Case for_inference[] = {{.precision = kBf16OverFp8},
                                {.dims = {320, 256, Cache::latent}},
                                {.scoring = {.v_scale = {always(2)}}}};
  for (Case spec : for_inference) {
    spec.requests = lengths({5});
    expect_rejected({"for inference", "dropout", [](Call& c) { c.run.dropout.probability = 0.1; }},
                    Call(device(), spec));
  }
}

}  // namespace
}  // namespace trunkline::test
