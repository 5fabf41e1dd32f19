# The CUDA back end where nvcc is found, and a stand-in that says so where it is not.
include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
list(TRANSFORM TRUNKLINE_CUDA_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)

set(TRUNKLINE_CUDA_ARCHITECTURES native CACHE STRING
    "GPUs to compile for: native (this machine's, or 80;90 if it has none), all, or a list")

# The planner must round alike on the host, on the GPU and on the tests' model of one.
target_compile_options(trunkline_host PRIVATE -ffp-contract=off)
target_compile_options(trunkline_host_objects INTERFACE
                       "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")

set(minimum_cuda 12.5)  # for cudaGetDriverEntryPointByVersion
set(why_not "")
if(NOT TRUNKLINE_CUDA)
  set(why_not "TRUNKLINE_CUDA is ${TRUNKLINE_CUDA}")
else()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_ARCHITECTURES OFF)  # they differ from file to file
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
  trunkline_choose_architectures(architectures "${TRUNKLINE_CUDA_ARCHITECTURES}")
  list(JOIN architectures , architectures_text)
  message(NOTICE "trunkline: building for the CPU and for GPU architectures ${architectures_text} "
                 "(CUDA ${CMAKE_CUDA_COMPILER_VERSION})")
  set(CMAKE_CUDA_STANDARD 20)
  # Debian 12's CMake, 3.25.1, does not know the flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  if(NOT PROJECT_IS_TOP_LEVEL)
    # CMake adds the runtime only where CUDA is enabled, and the parent need not enable it.
    find_library(TRUNKLINE_CUDA_RUNTIME cudart_static REQUIRED
                 HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
    target_link_libraries(trunkline PRIVATE $<BUILD_INTERFACE:${TRUNKLINE_CUDA_RUNTIME}> dl rt)
  endif()
  target_sources(trunkline PRIVATE ${TRUNKLINE_CUDA_SOURCES})
  set_target_properties(trunkline PROPERTIES
    CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(trunkline SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # A spill is then a warning, which fails CI.
  target_compile_options(trunkline PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
  # Not for nvcc, which would split the value at its commas.
  target_compile_definitions(trunkline PRIVATE
                             "$<$<COMPILE_LANGUAGE:CXX>:TL_CUDA_ARCHITECTURES=${architectures_text}>")

  set(TRUNKLINE_HOPPER_CODE -gencode=arch=compute_90a,code=sm_90a)
  trunkline_code_options(TRUNKLINE_PORTABLE_CODE "${architectures}")
  foreach(source IN LISTS TRUNKLINE_CUDA_SOURCES)
    if(source MATCHES "/src/cuda/sm90/[^/]*\\.cu$")
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${TRUNKLINE_HOPPER_CODE})
    elseif(source MATCHES "\\.cu$")
      set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS ${TRUNKLINE_PORTABLE_CODE})
    endif()
  endforeach()
  set_property(SOURCE src/cuda/planner.cu APPEND PROPERTY COMPILE_OPTIONS
               --fmad=false -Xcompiler=-ffp-contract=off)
endif()
