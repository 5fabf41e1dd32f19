cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(trunkline VERSION ${version} LANGUAGES CXX)

set(TRUNKLINE_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (where nvcc is found), ON or OFF")
option(TRUNKLINE_ARM_FP16 "On Arm, let decode sum q.k in fp16, which loses accuracy" OFF)
option(TRUNKLINE_INSTALL "Add rules that install the C++ library" ${PROJECT_IS_TOP_LEVEL})
option(TRUNKLINE_TESTS "Build the tests and examples" OFF)
option(TRUNKLINE_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# A parent project without a build type would leave the kernels unoptimised.
add_compile_options("$<$<CONFIG:>:-O3>")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TRUNKLINE_WERROR})

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

# Everything but the CUDA back end, as objects that the tests link with their model of a GPU too.
add_library(trunkline_host OBJECT
  src/api/appending.cpp
  src/api/argument.cpp
  src/api/backward.cpp
  src/api/batch.cpp
  src/api/checks.cpp
  src/api/layer.cpp
  src/api/operations.cpp
  src/api/overlap.cpp
  src/api/plan.cpp
  src/api/plan_reuse.cpp
  src/api/runtime.cpp
  src/api/scoring.cpp
  src/api/sizing.cpp
  src/cache/page_pool.cpp
  src/cache/page_store.cpp
  src/cache/paged_cache.cpp
  src/cache/sequence_cache.cpp
  src/cpu/backend.cpp
  src/cpu/backward.cpp
  src/cpu/dispatch.cpp
  src/cpu/measure.cpp
  src/cpu/threads.cpp
  src/plan/fault.cpp
  src/plan/report.cpp)
target_include_directories(trunkline_host PRIVATE include src)
target_compile_definitions(trunkline_host PRIVATE TL_VERSION="${PROJECT_VERSION}")
target_link_libraries(trunkline_host PRIVATE OpenMP::OpenMP_CXX)

add_library(trunkline_host_objects INTERFACE)
target_sources(trunkline_host_objects INTERFACE $<TARGET_OBJECTS:trunkline_host>)
target_include_directories(trunkline_host_objects INTERFACE include src)
target_link_libraries(trunkline_host_objects INTERFACE OpenMP::OpenMP_CXX Threads::Threads)

add_library(trunkline STATIC)
add_library(trunkline::trunkline ALIAS trunkline)
target_include_directories(trunkline PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(trunkline PUBLIC cxx_std_20)
target_link_libraries(trunkline PRIVATE $<BUILD_INTERFACE:trunkline_host_objects>
                                        OpenMP::OpenMP_CXX Threads::Threads)

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  add_subdirectory(python)
elseif(TRUNKLINE_INSTALL)
  include(cmake/install.cmake)
endif()
if(TRUNKLINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
