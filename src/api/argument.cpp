#include "api/argument.h"

#include <algorithm>
#include <cstdlib>

#include "core/require.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

std::ostream& operator<<(std::ostream& out, Dims dims) {
  out << '[';
  for (int axis = 0; axis < dims.rank; ++axis) out << (axis == 0 ? "" : ", ") << dims.sizes[axis];
  return out << ']';
}

Argument::Argument(const char* name, const View& view, int rank, const char* layout)
    : name_(name), layout_(layout), view_(view) {
  require(view.rank == rank, name, " has ", view.rank, " dimensions, but needs ", rank, ": ",
          layout, ".");
  for (int axis = 0; axis < rank; ++axis) {
    require(size(axis) >= 0 && size(axis) < INT32_MAX, name, " has shape ", dims(),
            ", but each size must be from 0 to ", INT32_MAX - 1, ".");
  }
  if (empty()) return;
  require(view.data != nullptr, name, " has shape ", dims(), " but a null pointer. Set its data.");
  require(reinterpret_cast<uintptr_t>(view.data) % size_of(dtype()) == 0, name, " starts at ",
          view.data, ", which is not aligned for ", dtype(), ". Pass an aligned copy.");
}

bool Argument::empty() const {
  return std::any_of(view_.shape.begin(), view_.shape.begin() + view_.rank,
                     [](int64_t size) { return size == 0; });
}

const Argument& Argument::require_vectors() const {
  require<TypeError>(
      dtype() == DType::float32 || dtype() == DType::float16 || dtype() == DType::bfloat16, name_,
      " has dtype ", dtype(), ". Convert it to bfloat16, float16 or float32.");
  const int last = view_.rank - 1;
  require(empty() || size(last) == 1 || stride(last) == 1, name_, " has stride ", stride(last),
          " in its last dimension, which must be contiguous. Pass a contiguous copy.");
  return *this;
}

const Argument& Argument::require_float32() const {
  require<TypeError>(dtype() == DType::float32, name_, " has dtype ", dtype(),
                     ". Convert it to float32.");
  return *this;
}

const Argument& Argument::require_integers() const {
  require<TypeError>(dtype() == DType::int32 || dtype() == DType::int64, name_, " has dtype ",
                     dtype(), ". Convert it to int32 or int64.");
  return *this;
}

const Argument& Argument::require_shape(std::initializer_list<int64_t> shape) const {
  require(std::equal(shape.begin(), shape.end(), view_.shape.begin()), name_, " has shape ", dims(),
          ", but the other arguments need ", Dims{shape.begin(), view_.rank}, ": ", layout_, ".");
  return *this;
}

const Argument& Argument::require_device(Device device, const char* holder) const {
  require(view_.device == device, name_, " is on ", view_.device, ", but ", holder, " is on ",
          device, ". Move them to one device.");
  return *this;
}

const Argument& Argument::require_distinct_elements() const {
  if (empty()) return *this;
  // Of any two axes, one must step over the whole of the other.
  const auto steps_over = [&](int outer, int inner) {
    return std::abs(stride(outer)) > std::abs(stride(inner)) * (size(inner) - 1);
  };
  for (int a = 0; a < view_.rank; ++a) {
    bool distinct = size(a) == 1 || stride(a) != 0;
    for (int b = 0; b < a; ++b) {
      distinct = distinct && (size(a) == 1 || size(b) == 1 || steps_over(a, b) || steps_over(b, a));
    }
    require(distinct, name_, " has shape ", dims(), " and strides ",
            Dims{view_.strides.data(), view_.rank},
            ", so its elements overlap. Pass an array of its own, not an expanded one.");
  }
  return *this;
}

int64_t Argument::stride(int axis) const {
  return axis < view_.rank && size(axis) > 1 ? view_.strides[axis] : 0;
}

// The engine has one type for inputs and outputs, and writes only through the latter.
TokenArray Argument::tokens() const {
  return {const_cast<void*>(view_.data), stride(0), stride(1)};
}

PagedArray Argument::pages() const {
  return {const_cast<void*>(view_.data), stride(0), stride(1), stride(2)};
}

IndexArray Argument::indices() const {
  return {view_.data, dtype() == DType::int64, stride(0), stride(1)};
}

}  // namespace trunkline::api
