#include "api/argument.h"

#include <algorithm>

#include "api/overlap.h"
#include "core/require.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

std::ostream& operator<<(std::ostream& out, Dims dims) {
  out << '[';
  for (int axis = 0; axis < dims.rank; ++axis) out << (axis == 0 ? "" : ", ") << dims.sizes[axis];
  return out << ']';
}

Argument::Argument(const char* name, const View& view, int rank, const char* layout)
    : Argument(name, view, rank, layout, false) {}

Argument Argument::of_tokens(const char* name, const View& view, int rank, const char* layout) {
  return {name, view, rank, layout, view.rank == rank + 1};
}

Argument Argument::alike(const char* name, const View& view, int rank, const char* layout) const {
  const Argument other(name, view, rank, layout, in_sequences_);
  require(
      other.sequence_tokens() == sequence_tokens() && (!in_sequences_ || other.size(0) == size(0)),
      name, " has shape ", other.dims(), ", but ", name_, " has ", dims(),
      ". Give them the same batch and seq.");
  return other;
}

Argument::Argument(const char* name, const View& view, int rank, const char* layout,
                   bool in_sequences)
    : name_(name), layout_(layout), view_(view), in_sequences_(in_sequences) {
  rank += extra_axes();
  require(view.rank == rank, name, " has ", view.rank, " dimensions, but needs ", rank, ": ",
          layout, in_sequences ? ", with [batch, seq] for tokens" : "",
          view.rank < rank ? ". Add the missing axis, as in x[:, None]."
                           : ". Drop or flatten an axis, as in x[:, 0].");
  for (int axis = 0; axis < rank; ++axis) {
    require(view.shape[axis] >= 0 && view.shape[axis] < INT32_MAX, name, " has shape ", dims(),
            ", but each size must be from 0 to ", INT32_MAX - 1, ".");
  }
  require(rank == 0 || size(0) < INT32_MAX, name, " has shape ", dims(), ", but may have at most ",
          INT32_MAX - 1, " tokens. Split the batch.");
  if (empty()) return;
  require(view.data != nullptr, name, " has shape ", dims(),
          " but no memory: its data is null. Pass an allocated array.");
  require(reinterpret_cast<uintptr_t>(view.data) % size_of(dtype()) == 0, name, " starts at ",
          view.data, ", which is not aligned for ", dtype(), ". Pass an aligned copy.");
}

bool Argument::empty() const {
  return std::any_of(view_.shape.begin(), view_.shape.begin() + view_.rank,
                     [](int64_t size) { return size == 0; });
}

const Argument& Argument::require_vectors() const {
  return dtype() == DType::float8_e4m3 ? require_rows() : require_floats().require_rows();
}

const Argument& Argument::require_rows() const {
  const int last = view_.rank - 1;
  require(empty() || view_.shape[last] == 1 || stride(last) == 1, name_, " has stride ",
          stride(last),
          " in its last dimension, which must be contiguous. Pass a contiguous copy.");
  return *this;
}

const Argument& Argument::require_floats() const {
  require<TypeError>(
      dtype() == DType::float32 || dtype() == DType::float16 || dtype() == DType::bfloat16, name_,
      " has dtype ", dtype(), ". Convert it to bfloat16, float16 or float32.");
  return *this;
}

const Argument& Argument::require_dtype_of(const Argument& other) const {
  require<TypeError>(dtype() == other.dtype(), name_, " has dtype ", dtype(), ", but ", other.name_,
                     " has ", other.dtype(), ". Give them one dtype.");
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
  int axis = 0;
  const bool fits =
      std::ranges::all_of(shape, [&](int64_t wanted) { return size(axis++) == wanted; });
  require(fits, name_, " has shape ", dims(), ", but the other arguments need ",
          Dims{shape.begin(), view_.rank - extra_axes()}, ": ", layout_, ".");
  return *this;
}

const Argument& Argument::require_device(Device device, const char* holder) const {
  require(view_.device == device, name_, " is on ", view_.device, ", but ", holder, " is on ",
          device, ". Move them to one device.");
  return *this;
}

const Argument& Argument::require_distinct_elements() const {
  require(empty() || !may_overlap_itself(view_), name_, " has shape ", dims(), " and strides ",
          Dims{view_.strides.data(), view_.rank},
          ", so its elements overlap. Pass an array of its own, not an expanded one.");
  return *this;
}

const Argument& Argument::require_apart_from(const Argument& other) const {
  require(empty() || other.empty() || !overlap(view_, other.view_), name_, " overlaps ",
          other.name_, " in memory, and the call writes to it. Pass a copy of one of them.");
  return *this;
}

bool Argument::is_slice_of(const Argument& other) const {
  const int skipped = other.view_.rank - view_.rank;
  for (int axis = 0; axis < view_.rank; ++axis) {
    if (view_.shape[axis] != other.view_.shape[axis + skipped] ||
        stride(axis) != other.stride(axis + skipped)) {
      return false;
    }
  }
  const intptr_t distance =
      reinterpret_cast<intptr_t>(view_.data) - reinterpret_cast<intptr_t>(other.view_.data);
  const int64_t step = skipped == 0 ? 0 : other.stride(0) * size_of(dtype());
  if (dtype() != other.dtype() || step == 0) return dtype() == other.dtype() && distance == 0;
  return distance % step == 0 && distance / step >= 0 && distance / step < other.size(0);
}

int64_t Argument::stride(int axis) const {
  return axis < view_.rank && view_.shape[axis] > 1 ? view_.strides[axis] : 0;
}

bool Argument::is_first_columns_of(const Argument& other) const {
  const int last = view_.rank - 1;
  if (dtype() != other.dtype() || view_.shape[last] > other.view_.shape[last]) return false;
  if (empty()) return other.empty();
  for (int axis = 0; axis < last; ++axis) {
    if (view_.shape[axis] != other.view_.shape[axis] || stride(axis) != other.stride(axis))
      return false;
  }
  return view_.data == other.view_.data;
}

// The engine has one type for inputs and outputs, and writes only through the latter.
void* Argument::data(int64_t first_column) const {
  auto* first = static_cast<std::byte*>(const_cast<void*>(view_.data));
  return empty() ? first : first + first_column * size_of(dtype());
}

bool Argument::is_aligned() const {
  auto bits = reinterpret_cast<uintptr_t>(view_.data);
  for (int axis = 0; axis + 1 < view_.rank; ++axis) bits |= stride(axis) * size_of(dtype());
  return empty() || bits % 16 == 0;
}

TokenArray Argument::tokens(int64_t first_column) const {
  if (!in_sequences_ || empty()) return {data(first_column), stride(0), stride(1)};
  const int64_t each = view_.shape[1];
  return {data(first_column), stride(1), stride(2), stride(0) - each * stride(1),
          Divisor(static_cast<uint32_t>(each))};
}

PagedArray Argument::pages(int64_t first_column) const {
  return {data(first_column), stride(0), stride(1), stride(2)};
}

IndexArray Argument::indices() const {
  return {view_.data, true,     dtype() == DType::int64, !device().is_cpu() && !empty(),
          stride(0),  stride(1)};
}

}  // namespace trunkline::api
