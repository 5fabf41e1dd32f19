// What a call needs in order to run beside other Python threads, on the caller's stream.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cstdint>

#include "trunkline/view.h"

namespace trunkline::python {

/// Python ends a daemon thread that asks for the GIL after shutdown by unwinding its stack. Through
/// a destructor, as in nanobind's guard, that aborts the process; so the thread waits for the exit.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python libraries hand streams around
inline Stream as_stream(std::uintptr_t handle) { return reinterpret_cast<Stream>(handle); }

}  // namespace trunkline::python
