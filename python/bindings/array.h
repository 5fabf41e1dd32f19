// Python arrays as views, and arrays of our own for callers whose library cannot allocate one.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "trunkline/trunkline.h"

namespace trunkline::python {

namespace nb = nanobind;

/// Keeps an argument's memory alive, for as long as the view is used without the GIL.
///
/// `source` is anything with DLPack or the buffer protocol. NumPy can export bfloat16 through
/// neither, so a uint16 view in a `BFloat16Bits` stands for that.
class Borrowed {
 public:
  enum class Access : std::uint8_t { read, write };

  Borrowed(const char* name, nb::handle source, Access access = Access::read);

  const MutableView& view() const { return view_; }

 private:
  nb::ndarray<nb::ro> array_;
  MutableView view_;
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

void bind_arrays(nb::module_& module);

}  // namespace trunkline::python
