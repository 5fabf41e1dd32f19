// The description of one test input. The defaults are a common decode step.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/array.h"
#include "support/requests.h"
#include "trunkline/trunkline.h"

namespace trunkline::test {

struct Precision {
  const char* name;
  DType q;
  DType cache;
};

constexpr Precision kBf16{"bf16", DType::bfloat16, DType::bfloat16};
constexpr Precision kFp16{"fp16", DType::float16, DType::float16};
constexpr Precision kFp32{"fp32", DType::float32, DType::float32};
inline constexpr std::array kPrecisions{
    kBf16, kFp16, kFp32, Precision{"fp32 over bf16", DType::float32, DType::bfloat16},
    Precision{"fp32 over fp16", DType::float32, DType::float16}};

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
  RunOptions run{};

  std::optional<Precision> precision{};  ///< absent: each in turn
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
  bool must_share = false;  ///< the case is pointless unless the planner shares something
  bool must_find = false;   ///< a common range, whether or not sharing it pays
  bool large = false;       ///< too slow for the CUDA model
};

}  // namespace trunkline::test
