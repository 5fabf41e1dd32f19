#include "array.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

namespace trunkline::python {
namespace {

using namespace nb::literals;
using Code = nb::dlpack::dtype_code;

struct Format {
  DType dtype;
  Code code;
  const char* name;

  nb::dlpack::dtype dlpack() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
  }
};

constexpr Code kFloat8E4m3fn{10};  // of DLPack 1.1

// In the order of DType.
constexpr std::array<Format, 7> kFormats{{{DType::float32, Code::Float, "float32"},
                                          {DType::float16, Code::Float, "float16"},
                                          {DType::bfloat16, Code::Bfloat, "bfloat16"},
                                          {DType::int32, Code::Int, "int32"},
                                          {DType::int64, Code::Int, "int64"},
                                          {DType::float8_e4m3, kFloat8E4m3fn, "float8_e4m3fn"},
                                          {DType::boolean, Code::Bool, "bool"}}};

const Format& format_of(DType dtype) { return kFormats[static_cast<size_t>(dtype)]; }

[[noreturn]] void refuse_dtype(const char* name, const std::string& dtype) {
  throw TypeError(name + (" has dtype " + dtype) +
                  ". Convert values to bfloat16, float16, float32 or float8_e4m3fn, and indices to "
                  "int32 or int64.");
}

DType read_dtype(const char* name, nb::dlpack::dtype dtype) {
  for (const Format& format : kFormats) {
    if (format.dlpack() == dtype) return format.dtype;
  }
  constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const std::string bits = std::to_string(dtype.bits);
  refuse_dtype(name, dtype.code < kKinds.size() ? kKinds[dtype.code] + bits
                                                : "float" + bits + " of an unsupported format");
}

Device read_device(const char* name, const nb::ndarray<nb::ro>& array) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  if (type == nb::device::cuda::value) return Device::cuda(array.device_id());
  throw std::invalid_argument(name + (" is on a device of DLPack type " + std::to_string(type)) +
                              ". Move it to the CPU or to a CUDA GPU.");
}

[[noreturn]] void refuse_object(const char* name, nb::handle source) {
  if (nb::ndarray<nb::ro> readable; nb::try_cast(source, readable, false)) {
    throw std::invalid_argument(name + std::string(" is read-only. Pass a writable array."));
  }
  const std::string type = nb::inst_name(source).c_str();
  if (!nb::hasattr(source, "dtype")) {
    throw TypeError(name + (" is of type " + type) +
                    ". Pass a PyTorch tensor, a NumPy array or another array with DLPack; stack a "
                    "list of them first.");
  }
  const nb::str dtype = nb::str("{}").format(source.attr("dtype"));
  throw TypeError(
      name + (", a " + type + " of dtype ") + dtype.c_str() +
      ", cannot be read in place. Pass a plain copy of a supported dtype, in native byte order.");
}

/// An array of unsigned integers that stands for one of `dtype`.
struct Bits {
  Bits(nb::object array, std::string_view dtype)
      : array(std::move(array)), dtype(dtype_named(dtype)) {}

  nb::object array;
  DType dtype;
};

const Bits* bits_in(nb::handle source) {
  return nb::isinstance<Bits>(source) ? nb::inst_ptr<Bits>(source) : nullptr;
}

nb::ndarray<nb::ro> import_array(const char* name, nb::handle source, Access access) {
  if (const Bits* bits = bits_in(source)) source = bits->array;
  nb::ndarray<nb::ro> array;
  if (access == Access::write) {
    nb::ndarray<> writable;
    if (nb::try_cast(source, writable, false)) array = nb::ndarray<nb::ro>(writable);
  } else {
    nb::try_cast(source, array, false);
  }
  if (!array.is_valid()) refuse_object(name, source);
  return array;
}

bool is_contiguous(const nb::ndarray<nb::ro>& array) {
  std::int64_t elements = 1;
  for (size_t axis = array.ndim(); axis-- > 0;) {
    if (array.shape(axis) > 1 && array.stride(axis) != elements) return array.size() == 0;
    elements *= static_cast<std::int64_t>(array.shape(axis));
  }
  return true;
}

/// Contiguous memory on the CPU or a GPU.
class Allocation {
 public:
  Allocation(const std::vector<size_t>& shape, std::string_view dtype, std::optional<int> gpu)
      : shape_(shape), dtype_(dtype_named(dtype)), device_(device_of(gpu)) {
    bytes_ = size_of(dtype_);
    for (const size_t size : shape) bytes_ *= size;
    memory_ = allocate(device_, std::max<size_t>(bytes_, 1));
  }

  auto dlpack() {
    return nb::ndarray<nb::array_api>(memory_.get(), shape_.size(), shape_.data(), nb::find(this),
                                      nullptr, format_of(dtype_).dlpack(), dlpack_type_of(device_),
                                      device_.index);
  }

  void write(const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& from) {
    copy(device_, memory_.get(), from.data(), std::min(bytes_, from.nbytes()));
  }

  void read(const nb::ndarray<nb::c_contig, nb::device::cpu>& to) const {
    copy(device_, to.data(), memory_.get(), std::min(bytes_, to.nbytes()));
  }

 private:
  std::vector<size_t> shape_;
  DType dtype_;
  Device device_;
  size_t bytes_ = 0;
  std::shared_ptr<void> memory_;
};

}  // namespace

MutableView Loans::borrow(const char* name, nb::handle source, Access access) {
  const nb::ndarray<nb::ro>& array = arrays_.at(count_++) = import_array(name, source, access);
  if (array.ndim() > View::kMaxRank) {
    throw std::invalid_argument(name + (" has " + std::to_string(array.ndim())) +
                                " dimensions, but no argument has more than 4. Index the others, "
                                "as in kv[:, 0] and kv[:, 1].");
  }
  const Bits* bits = bits_in(source);
  const bool is_bits = bits != nullptr && std::cmp_equal(array.itemsize(), size_of(bits->dtype));
  MutableView view{.data = const_cast<void*>(array.data()),
                   .dtype = is_bits ? bits->dtype : read_dtype(name, array.dtype()),
                   .device = read_device(name, array),
                   .rank = static_cast<int>(array.ndim())};
  std::copy_n(array.shape_ptr(), view.rank, view.shape.begin());
  std::copy_n(array.stride_ptr(), view.rank, view.strides.begin());
  return view;
}

BorrowedBuffer::BorrowedBuffer(const char* name, nb::handle source)
    : array_(import_array(name, source, Access::write)),
      buffer_{const_cast<void*>(array_.data()), array_.nbytes(), read_device(name, array_)} {
  if (!is_contiguous(array_)) {
    throw std::invalid_argument(name + std::string(" has gaps or is transposed. Pass a contiguous "
                                                   "array, such as a slice of a vector of bytes."));
  }
}

DType dtype_named(std::string_view name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return format.dtype;
  }
  refuse_dtype("the array", std::string(name));
}

void bind_arrays(nb::module_& module) {
  nb::class_<Bits>(module, "Bits").def(nb::init<nb::object, std::string_view>());

  nb::class_<Allocation>(module, "Allocation")
      .def(nb::init<const std::vector<size_t>&, std::string_view, std::optional<int>>(), "shape"_a,
           "dtype"_a, "gpu"_a.none())
      .def("dlpack", &Allocation::dlpack)
      .def("write", &Allocation::write)
      .def("read", &Allocation::read);

  module.def(
      "inspect",
      [](const char* name, nb::handle array) {
        const MutableView view = Loans().borrow(name, array);
        nb::list shape;
        for (int axis = 0; axis < view.rank; ++axis) shape.append(view.shape[axis]);
        const auto gpu = view.device.is_cpu() ? std::nullopt : std::optional(view.device.index);
        return nb::make_tuple(nb::tuple(shape), format_of(view.dtype).name, gpu);
      },
      "name"_a, "array"_a.none());
}

}  // namespace trunkline::python
