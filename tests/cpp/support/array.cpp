#include "support/array.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

#include "support/number.h"
#include "trunkline/runtime.h"

namespace trunkline::test {
namespace {

template <class T>
T load(const std::uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(std::uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline double read(DType dtype, const std::uint8_t* from) {
  if (dtype == DType::float32) return load<float>(from);
  if (dtype == DType::int32) return load<std::int32_t>(from);
  if (dtype == DType::int64) return static_cast<double>(load<std::int64_t>(from));
  if (dtype == DType::boolean) return *from;
  return from_bits(dtype, dtype == kE4m3 ? *from : load<std::uint16_t>(from));
}

inline void write(DType dtype, std::uint8_t* to, double value) {
  if (dtype == DType::float32) return store(to, static_cast<float>(value));
  if (dtype == DType::int32) return store(to, static_cast<std::int32_t>(value));
  if (dtype == DType::int64) return store(to, static_cast<std::int64_t>(value));
  if (dtype == DType::boolean) return store(to, static_cast<std::uint8_t>(value));
  const std::uint16_t bits = to_bits(dtype, static_cast<float>(value));
  dtype == kE4m3 ? store(to, static_cast<std::uint8_t>(bits)) : store(to, bits);
}

}  // namespace

struct Array::Storage {
  Bytes host;
  Device device;
  std::map<int, std::shared_ptr<void>> mirrors;  // per GPU
};

Array::Array(DType dtype, const Shape& shape, Layout layout)
    : storage_(std::make_shared<Storage>()) {
  view_.dtype = dtype;
  view_.rank = static_cast<int>(shape.size());
  const int last = view_.rank - 1;

  const bool swapped = layout == Layout::head_major && last >= 2;
  const int aligned_gap = std::max(8, 16 / size_of(dtype));
  const int row_gap = layout == Layout::gapped        ? aligned_gap
                      : layout == Layout::odd_strides ? 1
                                                      : 0;
  std::int64_t elements = 1;
  for (int place = last; place >= 0; --place) {
    const bool trades = swapped && (place == last - 1 || place == last - 2);
    const int axis = trades ? 2 * last - 3 - place : place;
    if (layout == Layout::gapped && axis == 0) elements *= 2;
    view_.shape[axis] = shape[axis];
    view_.strides[axis] = elements;
    elements *= shape[axis] + (axis == last ? row_gap : 0);
  }
  if (layout == Layout::shifted || (layout == Layout::odd_strides && shape.empty())) ++elements;
  if (layout == Layout::shifted || layout == Layout::odd_strides) first_element_ = 1;
  storage_->host.assign(elements * size_of(dtype), kPoison);

  if (layout != Layout::reversed || elements == 0) return;
  for (int axis = 0; axis < last; ++axis) *this = slice(axis, shape[axis] - 1, shape[axis], -1);
}

template <class Visit>
void Array::for_each_element(Visit visit) const {
  Index end{1, 1, 1, 1};
  Index step{};
  for (int axis = 0; axis < view_.rank; ++axis) {
    end[4 - view_.rank + axis] = view_.shape[axis];
    step[4 - view_.rank + axis] = view_.strides[axis] * size_of(dtype());
  }
  std::uint8_t* const bytes = storage_->host.data();
  const std::int64_t first = first_element_ * size_of(dtype());
  for (std::int64_t a = 0; a < end[0]; ++a) {
    for (std::int64_t b = 0; b < end[1]; ++b) {
      for (std::int64_t c = 0; c < end[2]; ++c) {
        const std::int64_t row = first + a * step[0] + b * step[1] + c * step[2];
        for (std::int64_t d = 0; d < end[3]; ++d) visit(&bytes[row + d * step[3]]);
      }
    }
  }
}

Array Array::of(DType dtype, const Shape& shape, const std::vector<double>& values, Layout layout) {
  Array array(dtype, shape, layout);
  std::size_t next = 0;
  array.for_each_element([&](std::uint8_t* to) { write(dtype, to, values.at(next++)); });
  return array;
}

Array Array::normal(DType dtype, const Shape& shape, unsigned seed, Layout layout) {
  Array array(dtype, shape, layout);
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  array.for_each_element([&](std::uint8_t* to) { write(dtype, to, normal(random)); });
  return array;
}

Array Array::of_tokens(DType dtype, Shape shape, Layout layout, std::int64_t batch,
                       std::optional<std::int64_t> seq) {
  if (!seq) return {dtype, shape, layout};
  shape[0] = *seq;
  shape.insert(shape.begin(), batch);
  Array array(dtype, shape, layout);
  array.split_ = 1;
  return array;
}

Array Array::slice(int axis, std::int64_t first, std::int64_t count, std::int64_t step) const {
  if (axis == 0 && split_ == 1) throw std::logic_error("tokens in sequences cannot be sliced");
  axis += split_;
  Array part = *this;
  part.first_element_ += first * view_.strides[axis];
  part.view_.shape[axis] = count;
  part.view_.strides[axis] *= step;
  return part;
}

Array Array::clone() const {
  Array array = *this;
  array.storage_ = std::make_shared<Storage>();
  array.storage_->host = bytes();
  return array;
}

Array Array::transposed(int axis, int other) const {
  Array array = *this;
  std::swap(array.view_.shape[axis], array.view_.shape[other]);
  std::swap(array.view_.strides[axis], array.view_.strides[other]);
  return array;
}

std::int64_t Array::byte_offset(const Index& index) const {
  const auto offset = [&](std::int64_t a, std::int64_t b, std::int64_t c, std::int64_t d) {
    const Index& step = view_.strides;
    return (first_element_ + a * step[0] + b * step[1] + c * step[2] + d * step[3]) *
           size_of(dtype());
  };
  if (split_ == 0) return offset(index[0], index[1], index[2], index[3]);
  const std::int64_t seq = std::max<std::int64_t>(view_.shape[1], 1);
  return offset(index[0] / seq, index[0] % seq, index[1], index[2]);
}

double Array::get(const Index& index) const {
  return read(dtype(), &storage_->host[byte_offset(index)]);
}

void Array::set(const Index& index, double value) const {
  write(dtype(), &storage_->host[byte_offset(index)], value);
}

std::vector<float> Array::row(Index index) const {
  std::vector<float> values;
  for (std::int64_t& d = index[rank() - 1]; d < size(rank() - 1); ++d) {
    values.push_back(static_cast<float>(get(index)));
  }
  return values;
}

void Array::set_row(Index index, const std::vector<float>& values) const {
  for (std::int64_t& d = index[rank() - 1]; d < size(rank() - 1); ++d) set(index, values.at(d));
}

void Array::fill(double value) const {
  for_each_element([&](std::uint8_t* to) { write(dtype(), to, value); });
}

void Array::poison() const {
  for_each_element([size = size_of(dtype())](std::uint8_t* to) { std::fill_n(to, size, kPoison); });
}

void Array::assign(const Array& other) const {
  if (other.view_.shape != view_.shape || other.view_.strides != view_.strides) {
    throw std::logic_error("the arrays differ in shape or layout");
  }
  if (other.storage_ != storage_) std::ranges::copy(other.bytes(), storage_->host.begin());
}

std::vector<float> Array::values() const {
  std::vector<float> values;
  values.reserve(std::accumulate(view_.shape.begin(), view_.shape.begin() + view_.rank,
                                 std::int64_t{1}, std::multiplies{}));
  for_each_element(
      [&](const std::uint8_t* from) { values.push_back(static_cast<float>(read(dtype(), from))); });
  return values;
}

const Bytes& Array::bytes() const { return storage_->host; }

bool Array::gaps_hold_poison() const {
  const Array gaps = clone();
  gaps.poison();
  return gaps.bytes() == Bytes(bytes().size(), kPoison);
}

MutableView Array::on(Device device) const {
  Storage& storage = *storage_;
  MutableView view = view_;
  view.device = storage.device = device;
  if (storage.host.empty()) return view;

  std::uint8_t* base = storage.host.data();
  if (!device.is_cpu()) {
    std::shared_ptr<void>& mirror = storage.mirrors[device.index];
    if (!mirror) mirror = allocate(device, storage.host.size());
    copy(device, mirror.get(), base, storage.host.size());
    base = static_cast<std::uint8_t*>(mirror.get());
  }
  view.data = base + byte_offset({});
  return view;
}

void Array::fetch() const {
  Storage& storage = *storage_;
  if (storage.device.is_cpu() || storage.host.empty()) return;
  copy(storage.device, storage.host.data(), storage.mirrors.at(storage.device.index).get(),
       storage.host.size());
}

}  // namespace trunkline::test
