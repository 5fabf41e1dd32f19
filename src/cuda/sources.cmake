# The files of the CUDA back end, from the root of the repository.
set(TRUNKLINE_CUDA_SOURCES
  src/cuda/append.cu
  src/cuda/backend.cpp
  src/cuda/dispatch.cpp
  src/cuda/merge.cu
  src/cuda/page_copy.cu
  src/cuda/plan_memory.cpp
  src/cuda/planner.cu
  src/cuda/runtime.cpp
  src/cuda/sm80/attend.cu
  src/cuda/sm90/attend.cu
  src/cuda/sm90/tensor_map.cpp
  src/cuda/stream_memory.cpp
  src/cuda/upload.cpp)
