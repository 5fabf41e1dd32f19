// The description of one test input. The defaults are a common decode step.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/array.h"
#include "support/number.h"
#include "support/requests.h"
#include "trunkline/trunkline.h"

namespace trunkline::test {

struct Precision {
  const char* name;
  DType q;
  DType cache;

  constexpr DType out() const { return q == kE4m3 ? DType::bfloat16 : q; }
};

constexpr Precision kBf16{"bf16", DType::bfloat16, DType::bfloat16};
constexpr Precision kFp16{"fp16", DType::float16, DType::float16};
constexpr Precision kFp32{"fp32", DType::float32, DType::float32};
inline constexpr std::array kPrecisions{
    kBf16, kFp16, kFp32, Precision{"fp32 over bf16", DType::float32, DType::bfloat16},
    Precision{"fp32 over fp16", DType::float32, DType::float16}};

constexpr Precision kFp8{"fp8", kE4m3, kE4m3};
constexpr Precision kBf16OverFp8{"bf16 over fp8", DType::bfloat16, kE4m3};
constexpr Precision kFp16OverFp8{"fp16 over fp8", DType::float16, kE4m3};
inline constexpr std::array kFp8Precisions{kBf16OverFp8, kFp16OverFp8, kFp8,
                                           Precision{"fp32 over fp8", DType::float32, kE4m3}};

struct Heads {
  int q = 8;
  int kv = 2;
};

/// Where the columns of K and V lie.
enum class Cache : std::uint8_t {
  separate,
  latent,      ///< V is the first columns of K, and the rest are the rotary part
  rope_apart,  ///< a latent, with the rotary parts of q and K in arrays of their own
};

struct Dims {
  int qk = 128;  ///< with the rotary part
  int v = qk;
  Cache cache = Cache::separate;

  bool is_latent() const { return cache != Cache::separate; }
  int rope_apart() const { return cache == Cache::rope_apart ? qk - v : 0; }
};

/// A number for each token and head.
using Formula = std::function<double(int token, int head)>;

inline Formula always(double value) {
  return [=](int /*token*/, int /*head*/) { return value; };
}

/// The elements of the inputs: the same along a row, or standard normal where absent.
/// For K and V, a formula's token is the position in the sequence. Of a latent, `k` gives only the
/// rotary part.
struct Data {
  Formula q{};
  Formula k{};
  Formula v{};
  /// Instead, random by position, and the same in every request of every case.
  bool one_text = false;
};

/// How a batch tells where its keys lie.
enum class Keys : std::uint8_t { paged, dense, packed };

/// The shape of an array that broadcasts to [batch, heads].
enum class Spread : std::uint8_t {
  both,
  heads,     ///< [heads]
  requests,  ///< [batch, 1]
  scalar,    ///< of no dimensions
  expanded,  ///< [batch, heads], with strides of 0
};

/// An array of `RunOptions`. The formula's token is the request.
struct PerHead {
  Formula value{};
  Spread spread = Spread::both;
};

/// The arrays of `RunOptions`, each absent without its formula.
struct Scoring {
  PerHead alibi_slopes{};
  PerHead q_scale{};
  PerHead k_scale{};
  PerHead v_scale{};
  Formula sink_logits{};  ///< of token 0
  DType sink_dtype = DType::float32;
  Formula tree_mask{};  ///< of a query and a key, both numbered among their request's queries
};

/// The call is given the query tokens' K and V, whose slots hold NaN before it.
struct Appending {
  int rotary_dim = 0;  ///< 0: nothing is turned
  bool interleaved = false;
  Formula positions{};  ///< of each token, with head 0; absent: its place in its sequence
  DType table_dtype = DType::float32;
  bool q_in_place = false;
  std::optional<DType> dtype{};  ///< of k and v; absent: the output's
};

/// The least size of each array, so that different batches fit the same buffers.
struct Padding {
  int requests = 0;  ///< the added ones have length 0
  /// If not 0, the batch has query offsets, and the added requests have no query.
  int query_tokens = 0;
  int table_width = 0;  ///< for CSR, on average
  int pages = 0;
};

struct Case {
  std::string name{};
  Requests requests{};
  Heads heads{};
  Dims dims{};
  int page_size = 16;
  PlanOptions plan{};
  RunOptions run{};  ///< without arrays
  Scoring scoring{};
  std::optional<Appending> append{};

  Keys keys = Keys::paged;
  bool without_lengths = false;  ///< the dense or packed keys fill their room
  bool sequences = false;        ///< q is [batch, seq, heads, dim]
  bool batch_index = false;      ///< rows are shuffled, and one serves all requests that it can
  bool seqused_q = false;        ///< given even if no request needs it
  bool left_pad = false;         ///< likewise

  std::optional<Precision> precision{};  ///< absent: each in turn
  bool fp8 = false;                      ///< the turns are those of `kFp8Precisions`
  bool fp32_out = false;
  Layout layout = Layout::token_major;
  std::optional<Layout> v_layout{};     ///< absent: `layout`
  std::optional<Layout> rope_layout{};  ///< likewise, for a rotary part that lies apart
  DType index_dtype = DType::int32;
  bool tables_on_host = false;
  bool csr = false;
  Padding padded_to{};
  std::optional<int> unused_page_id{};  ///< absent: a mix of invalid and stale ones
  Data data{};
  unsigned seed = 0;

  Formula out{};  ///< the result worked out by hand, to hold within output rounding
  Formula lse{};
  double out_tolerance = 0;  ///< relative; replaces that rounding
  bool must_share = false;   ///< the case is pointless unless the planner shares something
  bool must_find = false;    ///< a common range, whether or not sharing it pays
  bool brief = false;        ///< for each precision, one modelled GPU with each kernel is enough
  bool large = false;        ///< too slow for the CUDA model
};

}  // namespace trunkline::test
