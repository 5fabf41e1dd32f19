// Graphs, and what may not happen while a stream captures one.
#pragma once

#include <string>
#include <thread>
#include <vector>

#include "runtime/stream.h"

struct CUgraph_st {
  std::vector<trunkline::cuda_model::Task> tasks;
  std::vector<std::shared_ptr<void>> user_objects;
};

namespace trunkline::cuda_model {

struct Capture {
  void add(Task task);

  /// Refuses the call. Nothing more can be captured, and the capture ends with no graph.
  [[noreturn]] void spoil(cudaError_t error, const std::string& message);

  cudaStreamCaptureMode mode;
  unsigned long long id;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<CUgraph_st> graph = std::make_unique<CUgraph_st>();
  bool spoilt = false;
};

/// For calls that conflict with a capture of their own stream, in any mode.
void require_not_capturing(const char* call, const Queue& queue);

/// For calls that a graph could not replay, which the capture modes allow or forbid.
void require_safe(const char* call);

}  // namespace trunkline::cuda_model
