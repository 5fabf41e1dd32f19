// A view with its name, and the checks that apply to any array.
#pragma once

#include <initializer_list>
#include <optional>
#include <ostream>

#include "core/problem.h"
#include "trunkline/view.h"

namespace trunkline::api {

/// Prints as [2, 3].
struct Dims {
  const int64_t* sizes;
  int rank;
};

std::ostream& operator<<(std::ostream& out, Dims dims);

/// Adds axes of size 1 in front, up to `rank`.
template <class Void>
BasicView<Void> with_leading_axes(BasicView<Void> view, int rank) {
  const int added = rank - view.rank;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.shape[axis] = axis < added ? 1 : view.shape[axis - added];
    view.strides[axis] = axis < added ? 0 : view.strides[axis - added];
  }
  view.rank = rank;
  return view;
}

class Argument {
 public:
  /// Checks that the view has the `rank` that `layout` spells out, and is well formed.
  Argument(const char* name, const View& view, int rank, const char* layout);

  /// For a layout that begins with tokens. With one more axis, they are [batch, seq], which the
  /// sizes and checks then count as one.
  static Argument of_tokens(const char* name, const View& view, int rank, const char* layout);

  /// Another array whose tokens must be laid out as this one's.
  Argument alike(const char* name, const View& view, int rank, const char* layout) const;

  const char* name() const { return name_; }
  DType dtype() const { return view_.dtype; }
  Device device() const { return view_.device; }
  int64_t size(int axis) const {
    return axis == 0 && in_sequences_ ? view_.shape[0] * view_.shape[1]
                                      : view_.shape[axis + extra_axes()];
  }
  std::optional<int64_t> sequence_tokens() const {
    return in_sequences_ ? std::optional(view_.shape[1]) : std::nullopt;
  }
  Dims dims() const { return {view_.shape.data(), view_.rank}; }
  bool empty() const;
  /// Along an axis of the view itself. Zero if that has size 1, where it may be anything.
  int64_t stride(int axis) const;

  /// Floating point, with a contiguous last dimension.
  const Argument& require_vectors() const;
  const Argument& require_rows() const;    ///< a contiguous last dimension
  const Argument& require_floats() const;  ///< of 16 or 32 bits
  const Argument& require_float32() const;
  const Argument& require_dtype_of(const Argument& other) const;
  const Argument& require_integers() const;
  const Argument& require_shape(std::initializer_list<int64_t> shape) const;
  /// `holder` names what is on that device.
  const Argument& require_device(Device device, const char* holder) const;
  /// For outputs: no two elements lie at one address.
  const Argument& require_distinct_elements() const;
  /// For outputs: no byte of it is part of `other`.
  const Argument& require_apart_from(const Argument& other) const;

  /// Whether it is `other` itself or, if that has one more axis, `other[i]`.
  bool is_slice_of(const Argument& other) const;

  /// Whether it is `other[..., :n]`.
  bool is_first_columns_of(const Argument& other) const;

  /// Whether every row starts at a multiple of 16 bytes.
  bool is_aligned() const;

  TokenArray tokens(int64_t first_column = 0) const;
  PagedArray pages(int64_t first_column = 0) const;
  IndexArray indices() const;

 private:
  Argument(const char* name, const View& view, int rank, const char* layout, bool in_sequences);

  int extra_axes() const { return in_sequences_ ? 1 : 0; }
  void* data(int64_t first_column) const;

  const char* name_;
  const char* layout_;
  View view_;
  bool in_sequences_;  // the first two axes are [batch, seq]
};

}  // namespace trunkline::api
