# Kernels are compiled as C++ here. Source properties hold per directory, so nvcc's builds of the
# same files are not affected.
function(compile_as_cxx)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
endfunction()

# These follow the library's pointers and handles, so the sanitized programs have a copy of them.
set(outward_sources
  device/copy.cpp device/tensor_copy.cpp runtime/device.cpp runtime/graph.cpp runtime/launch.cpp
  runtime/memory.cpp runtime/stream.cpp)
# These touch only registers and shared memory, whose bounds they check themselves.
set(inward_sources
  device/barrier.cpp device/block.cpp device/fiber.cpp device/fp8_product.cpp device/mma.cpp
  device/registers.cpp device/scheduler.cpp device/shared_memory.cpp device/warp.cpp
  device/wgmma.cpp)
add_library(cuda_model STATIC ${outward_sources} ${inward_sources})
compile_as_one(cuda_model outward ${outward_sources})
compile_as_one(cuda_model inward ${inward_sources})
set(product_includes ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(cuda_model PUBLIC include ${product_includes} PRIVATE .)
target_compile_features(cuda_model PUBLIC cxx_std_20)
target_compile_options(cuda_model
  # Kernels load vectors through casts, say `#pragma unroll`, and take tensor maps by value.
  PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi
         $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>
  PRIVATE -O3)  # the tests spend their time here, in debug builds too

set(kernel_sources)
foreach(source IN LISTS TRUNKLINE_CUDA_SOURCES)
  cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  list(APPEND kernel_sources ${source})
endforeach()
compile_as_cxx(${kernel_sources})
add_library(trunkline_on_model STATIC ${kernel_sources})
# The model comes first, so that its headers hide the ones that they stand in for.
target_link_libraries(trunkline_on_model PUBLIC cuda_model PRIVATE trunkline_host_objects)
target_compile_definitions(trunkline_on_model PRIVATE TL_CUDA_ARCHITECTURES=80,90)

set(portable_tests copy_test.cu product_test.cu thread_test.cu)
set(hopper_tests sm90_fp8_test.cu sm90_tma_test.cu sm90_wgmma_test.cu)
set(instruction_tests ${portable_tests} ${hopper_tests})
list(TRANSFORM instruction_tests PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/tests/)
compile_as_cxx(${instruction_tests})
add_test_objects(cuda_model_suites ${instruction_tests} tests/fault_test.cpp tests/runtime_test.cpp
                                   tests/stream_test.cpp)
target_link_libraries(cuda_model_suites PUBLIC cuda_model)
add_executable(cuda_model_tests)
target_link_libraries(cuda_model_tests PRIVATE cuda_model_suites)
add_test(NAME cuda_model COMMAND cuda_model_tests)
set_tests_properties(cuda_model PROPERTIES LABELS model)

if(TRUNKLINE_SANITIZED_TESTS)
  add_copy(trunkline_on_model sanitized "${kernel_sanitizers}")
  list(JOIN outward_sources | outward)
  add_sanitized_copy(cuda_model ${outward})  # the rest comes from the plain archive
  add_sanitized_program(sanitized_cuda_model_tests $<TARGET_OBJECTS:cuda_model_sanitized>
                        ${without_cuda})
  target_link_libraries(sanitized_cuda_model_tests PRIVATE cuda_model_suites)
  add_test(NAME sanitized_cuda_model COMMAND sanitized_cuda_model_tests)
  set_tests_properties(sanitized_cuda_model PROPERTIES LABELS sanitize)
endif()

if(TRUNKLINE_HAS_CUDA)
  add_subdirectory(tests)
endif()
