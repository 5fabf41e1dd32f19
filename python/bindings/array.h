// Python arrays as views, and arrays of our own for callers whose library cannot allocate one.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <optional>

#include "trunkline/trunkline.h"

namespace trunkline::python {

namespace nb = nanobind;

enum class Access : std::uint8_t { read, write };

/// Keeps a call's arguments alive, for as long as their views are used without the GIL.
///
/// A `source` is anything with DLPack or the buffer protocol. Where a library can export bfloat16
/// or FP8 through neither, a view as unsigned integers in a `Bits` stands for that.
class Loans {
 public:
  MutableView borrow(const char* name, nb::handle source, Access access = Access::read);

  /// Absent for None.
  std::optional<MutableView> borrow_optional(const char* name, nb::handle source,
                                             Access access = Access::read) {
    if (source.is_none()) return std::nullopt;
    return borrow(name, source, access);
  }

 private:
  std::array<nb::ndarray<nb::ro>, 32> arrays_;  // more than any call has
  size_t count_ = 0;
};

/// Likewise for scratch memory: a writable, contiguous array of any dtype and rank.
class BorrowedBuffer {
 public:
  BorrowedBuffer(const char* name, nb::handle source);

  const Buffer& buffer() const { return buffer_; }

 private:
  nb::ndarray<nb::ro> array_;
  Buffer buffer_;
};

DType dtype_named(std::string_view name);

/// The package names a device by its GPU's index, or by None for the CPU.
inline Device device_of(std::optional<int> gpu) { return gpu ? Device::cuda(*gpu) : Device::cpu(); }

inline int dlpack_type_of(Device device) {
  return device.is_cpu() ? nb::device::cpu::value : nb::device::cuda::value;
}

void bind_arrays(nb::module_& module);

}  // namespace trunkline::python
