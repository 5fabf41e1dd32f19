// A view with its name, and the checks that apply to any array.
#pragma once

#include <initializer_list>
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

class Argument {
 public:
  /// Checks that the view has the `rank` that `layout` spells out, and is well formed.
  Argument(const char* name, const View& view, int rank, const char* layout);

  const char* name() const { return name_; }
  DType dtype() const { return view_.dtype; }
  Device device() const { return view_.device; }
  int64_t size(int axis) const { return view_.shape[axis]; }
  Dims dims() const { return {view_.shape.data(), view_.rank}; }
  bool empty() const;

  /// Floating point, with a contiguous last dimension.
  const Argument& require_vectors() const;
  const Argument& require_float32() const;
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

  TokenArray tokens(int64_t first_column = 0) const;
  PagedArray pages(int64_t first_column = 0) const;
  IndexArray indices() const;

 private:
  /// Zero along an axis of size 1, whose stride may be anything.
  int64_t stride(int axis) const;
  void* data(int64_t first_column) const;

  const char* name_;
  const char* layout_;
  View view_;
};

}  // namespace trunkline::api
