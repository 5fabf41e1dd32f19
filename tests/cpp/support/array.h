// A strided array that tests read and write on the host and lend to any device.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "trunkline/view.h"

namespace trunkline::test {

using Index = std::array<std::int64_t, View::kMaxRank>;
using Shape = std::vector<std::int64_t>;
using Bytes = std::vector<std::uint8_t>;

/// Every byte of a new array: NaN in each floating format, -1 in the integer ones.
constexpr std::uint8_t kPoison = 0xFF;

enum class Layout : std::uint8_t {
  token_major,  ///< row-major, without gaps
  head_major,   ///< the two axes before the last trade places in memory
  interleaved,  ///< K and V are the halves of each page of one pool; q is cut from packed QKV
  fused,        ///< K and V are the halves of each row of one pool
  gapped,       ///< a gap after every row, and the first stride doubled
  reversed,     ///< negative strides
  shifted,      ///< without gaps, but one element into its storage
  odd_strides,  ///< a gap of one element before every row
};

/// Copies and slices share their storage, which is exactly as large as the layout needs, so that
/// AddressSanitizer sees a read past either end.
class Array {
 public:
  Array() = default;
  Array(DType dtype, const Shape& shape, Layout layout = Layout::token_major);

  /// `values` are in row-major order.
  static Array of(DType dtype, const Shape& shape, const std::vector<double>& values,
                  Layout layout = Layout::token_major);
  static Array normal(DType dtype, const Shape& shape, unsigned seed,
                      Layout layout = Layout::token_major);

  /// With `seq`, a device sees the first axis as [batch, seq]. Here it is still indexed by token.
  static Array of_tokens(DType dtype, Shape shape, Layout layout, std::int64_t batch,
                         std::optional<std::int64_t> seq);

  Array slice(int axis, std::int64_t first, std::int64_t count, std::int64_t step = 1) const;
  Array transposed(int axis, int other) const;

  /// With a storage of its own.
  Array clone() const;

  bool exists() const { return storage_ != nullptr; }
  DType dtype() const { return view_.dtype; }
  int rank() const { return view_.rank - split_; }
  std::int64_t size(int axis) const {
    return view_.shape[axis + split_] * (axis == 0 && split_ == 1 ? view_.shape[0] : 1);
  }

  double get(const Index& index) const;
  void set(const Index& index, double value) const;

  /// Along the last axis.
  std::vector<float> row(Index index) const;
  void set_row(Index index, const std::vector<float>& values) const;

  void fill(double value) const;
  void poison() const;

  /// Takes the whole storage of an array of the same shape and layout.
  void assign(const Array& other) const;

  /// In row-major order.
  std::vector<float> values() const;

  /// The whole storage, gaps included.
  const Bytes& bytes() const;
  bool gaps_hold_poison() const;

  /// Copies the storage to `device` and describes the array there.
  MutableView on(Device device) const;

  /// Copies the storage back from where `on` last put it.
  void fetch() const;

 private:
  struct Storage;

  std::int64_t byte_offset(const Index& index) const;

  /// Gives the address of each, in row-major order.
  template <class Visit>
  void for_each_element(Visit visit) const;

  std::shared_ptr<Storage> storage_;
  std::int64_t first_element_ = 0;
  int split_ = 0;  ///< 1 if the first axis is two of the view's
  MutableView view_;
};

}  // namespace trunkline::test
