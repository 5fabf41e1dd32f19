// The CUDA back end. A build without CUDA links absent.cpp, whose functions say so.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/backward.h"
#include "core/page_copy.h"
#include "cuda/lifetime.h"
#include "plan/runner.h"
#include "trunkline/runtime.h"

namespace trunkline::cuda {

bool is_built();

/// Empty where there is no driver or no GPU.
std::vector<GpuInfo> gpus();

std::shared_ptr<void> allocate(int device, size_t bytes);
void copy(int device, void* to, const void* from, size_t bytes, Stream stream);

/// Empty restores the default.
void choose_kernel(std::string_view name);

/// That new plans use.
std::string_view kernel_name(int device);
bool is_capturing(int device, Stream stream);

std::unique_ptr<plan::Runner> make_runner(int device, const Shape& shape, int sm_margin,
                                          Lifetime lifetime);
void merge(int device, const MergeProblem& problem, Stream stream);
void append(int device, const AppendProblem& problem, Stream stream);
void backward(int device, const BackwardProblem& problem, const plan::BatchArrays& batch,
              Stream stream);
void move_pages(int device, const PageMemory& to, const PageMemory& from,
                std::span<const PageMove> moves, Stream stream);

}  // namespace trunkline::cuda
