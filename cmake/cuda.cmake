# The CUDA back end where nvcc is found, and a stand-in that says so where it is not.
set(TRUNKLINE_CUDA_SOURCES
  src/cuda/append.cu
  src/cuda/backend.cpp
  src/cuda/merge.cu
  src/cuda/runtime.cpp
  src/cuda/sm90/attend.cu
  src/cuda/sm90/tensor_map.cpp
  src/cuda/stream_memory.cpp)
list(TRANSFORM TRUNKLINE_CUDA_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)

set(minimum_cuda 12.5)  # for cudaGetDriverEntryPointByVersion
set(why_not "")
if(NOT TRUNKLINE_CUDA)
  set(why_not "TRUNKLINE_CUDA is ${TRUNKLINE_CUDA}")
else()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_ARCHITECTURES 90a-real)
    if(CMAKE_VERSION VERSION_LESS 3.26)
      # It does not know the "a", which wgmma needs.
      set(CMAKE_CUDA_ARCHITECTURES OFF)
      string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_90a,code=sm_90a")
    endif()
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS minimum_cuda)
      set(why_not "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and ${minimum_cuda} or later is needed")
    endif()
  else()
    set(why_not "no working nvcc was found; put it on PATH or set CUDACXX")
  endif()
  if(why_not AND NOT TRUNKLINE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "TRUNKLINE_CUDA is ${TRUNKLINE_CUDA}, but ${why_not}")
  endif()
endif()

if(why_not)
  set(TRUNKLINE_HAS_CUDA OFF)
  message(NOTICE "trunkline: building for the CPU only (${why_not})")
  target_sources(trunkline PRIVATE src/cuda/absent.cpp)
else()
  set(TRUNKLINE_HAS_CUDA ON)
  message(NOTICE "trunkline: building for the CPU and Hopper (CUDA ${CMAKE_CUDA_COMPILER_VERSION})")
  set(CMAKE_CUDA_STANDARD 20)
  # Debian 12's CMake, 3.25.1, does not know the flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  target_sources(trunkline PRIVATE ${TRUNKLINE_CUDA_SOURCES})
  set_target_properties(trunkline PROPERTIES
    CUDA_STANDARD 20 CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES} CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(trunkline SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # A spill is then a warning, which fails CI.
  target_compile_options(trunkline PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
endif()
