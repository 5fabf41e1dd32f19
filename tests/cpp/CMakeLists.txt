# Both test programs link the same objects, so these see the library's headers and not the library.
add_library(test_objects INTERFACE)
target_include_directories(test_objects INTERFACE . ${PROJECT_SOURCE_DIR}/include)
target_compile_features(test_objects INTERFACE cxx_std_20)

set(support_sources
  support/array.cpp support/calculus.cpp support/contents.cpp support/dropout.cpp support/engine.cpp
  support/mask.cpp support/reference.cpp support/requests.cpp support/rotary.cpp
  support/scenario.cpp support/tables.cpp support/training.cpp)
# allocations.cpp stays apart, so that a program can leave it out.
add_library(test_support OBJECT ${support_sources} support/allocations.cpp)
compile_as_one(test_support support ${support_sources})
target_link_libraries(test_support PUBLIC test_objects)
# Fused multiply-adds would make the plain computation, and so the tolerance, differ by machine.
target_compile_options(test_support PRIVATE -O2 -fopenmp-simd -ffp-contract=off)

set(named_cases cases/addressing.cpp cases/appending.cpp cases/basic.cpp cases/cases.cpp
                cases/fp8.cpp cases/masks.cpp cases/scoring.cpp)

# Those from which `add_emulated_test` selects, and then the others.
add_test_objects(test_suites
  append_test.cpp attention_test.cpp backward_test.cpp fixture.cpp fp8_test.cpp merge_test.cpp
  plan_test.cpp rotate_test.cpp cases/backward.cpp cases/latent.cpp cases/random.cpp ${named_cases})
compile_as_one(test_suites cases ${named_cases})
target_link_libraries(test_suites PUBLIC test_objects)
if(NOT CMAKE_CROSSCOMPILING)
  target_sources(test_suites PRIVATE
    backward_errors_test.cpp bad_values_test.cpp capacity_test.cpp dense_test.cpp dropout_test.cpp
    errors_test.cpp feature_errors_test.cpp graph_test.cpp invariance_test.cpp offsets_test.cpp
    paged_cache_test.cpp planner_test.cpp sequence_cache_test.cpp stream_test.cpp viewers_test.cpp)
  set_source_files_properties(viewers_test.cpp PROPERTIES
    INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/src)
endif()

add_test_objects(cpu_suites cpu_test.cpp)
target_link_libraries(cpu_suites PUBLIC test_objects)
if(NOT CMAKE_CROSSCOMPILING)
  target_sources(cpu_suites PRIVATE callers_test.cpp fuzz_test.cpp size_test.cpp fuzz/attention.cpp
                                    fuzz/cache.cpp fuzz/mistakes.cpp fuzz/reading.cpp)
endif()
if(TRUNKLINE_ARM_FP16)
  target_sources(cpu_suites PRIVATE arm_fp16_test.cpp)
endif()

# These need a CUDA runtime, and each program compiles them against its own.
set(planner_sources device_planner_test.cpp prefill_test.cpp racing_batch_test.cpp twins.cpp)
set(cuda_sources ${planner_sources} device_test.cpp support/cuda_queue.cpp)
set_source_files_properties(${planner_sources} PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/src COMPILE_OPTIONS -ffp-contract=off)

add_test_objects(native_suites support/native_backends.cpp)
target_link_libraries(native_suites PUBLIC test_objects)
if(TRUNKLINE_HAS_CUDA)
  target_sources(native_suites PRIVATE ${cuda_sources})
  target_compile_definitions(native_suites PRIVATE TL_HAS_CUDA)
  target_include_directories(native_suites SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()
# The linker keeps the first copy of an inline function, and test_support has the optimised ones.
add_executable(native_tests)
target_link_libraries(native_tests PRIVATE test_support cpu_suites native_suites test_suites
                                           trunkline::trunkline)

if(TARGET trunkline_on_model)
  add_test_objects(model_suites model_test.cpp support/model_backends.cpp device_test.cpp
                                support/cuda_queue.cpp)
  add_test_objects(planner_suites ${planner_sources})
  target_link_libraries(model_suites PUBLIC test_objects cuda_model)
  target_link_libraries(planner_suites PUBLIC test_objects cuda_model)
  add_executable(model_tests)
  target_link_libraries(model_tests PRIVATE test_support model_suites planner_suites test_suites
                                            trunkline_on_model)
endif()

# Splits a program into shards that CTest runs side by side. Its tests are too many and too short
# for a process each.
function(add_sharded_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "FIRST_ONLY" "SHARDS;LABEL" "COMMAND;ENVIRONMENT")
  math(EXPR last "${arg_SHARDS} - 1")
  if(arg_FIRST_ONLY)
    set(last 0)
  endif()
  foreach(shard RANGE ${last})
    add_test(NAME ${name}_${shard} COMMAND ${arg_COMMAND} --gtest_brief=1)
    # Spinning threads would starve the other shards.
    set(environment GTEST_TOTAL_SHARDS=${arg_SHARDS} GTEST_SHARD_INDEX=${shard}
                    OMP_WAIT_POLICY=passive ${arg_ENVIRONMENT})
    set_tests_properties(${name}_${shard} PROPERTIES LABELS ${arg_LABEL} TIMEOUT 2400
                                                     ENVIRONMENT "${environment}")
  endforeach()
endfunction()

# An emulated CPU runs the cases that reach each kernel's edges at the least cost.
function(add_emulated_test name best_isa)
  set(selection Cpu.Forcing* Cpu.Finds* Merge.* Append.* PlanLife.Nan* Random/*/?
                */numerics_*overflow* */numerics_very* */pages_nan* */pages_empty* */mask_window*
                */dims_sweep_?0 */rows_1?_* */layout_odd*72 */latent_odd_dims*
                Fp8.*/*_serial Rotate.*/*_serial Mixed/*/?_* */softcap_in_every_loop
                */dropout_in_splits */score_all_at_once_24 Table/*/dims_40_40 Table/*/edge_16_*
                Table/*/layout_odd_strides_packed)
  list(JOIN selection : filter)
  add_sharded_test(${name} SHARDS 1 LABEL emulated
                   ENVIRONMENT TRUNKLINE_TEST_BEST_ISA=${best_isa} TRUNKLINE_TEST_SLOW_CPU=1
                   COMMAND ${ARGN} $<TARGET_FILE:native_tests> --gtest_filter=${filter})
endfunction()

if(CMAKE_CROSSCOMPILING)
  # The first CPU lacks fp16 arithmetic, and the second has it.
  add_emulated_test(neon neon ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu cortex-a72)
  if(TRUNKLINE_ARM_FP16)
    add_sharded_test(neonfp16 SHARDS 1 LABEL emulated ENVIRONMENT TRUNKLINE_TEST_BEST_ISA=neonfp16
                     COMMAND ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu neoverse-n1
                             $<TARGET_FILE:native_tests> --gtest_filter=Cpu.Finds*:ArmFp16.*)
  endif()
  return()
endif()

# The longest come first. With seven shards, each meets all six modelled GPUs.
if(TARGET model_tests)
  add_sharded_test(model SHARDS 7 LABEL model COMMAND model_tests)
endif()
add_sharded_test(native SHARDS 4 LABEL native COMMAND native_tests)

if(TRUNKLINE_SANITIZED_TESTS)
  add_sanitized_program(sanitized_native_tests support/native_backends.cpp ${without_cuda})
  target_link_libraries(sanitized_native_tests PRIVATE test_support cpu_suites test_suites)
  add_sanitized_copy(planner_suites)  # which instantiate the planner themselves
  add_sanitized_program(sanitized_model_tests
    $<TARGET_OBJECTS:trunkline_on_model_sanitized> $<TARGET_OBJECTS:cuda_model_sanitized>
    $<TARGET_OBJECTS:planner_suites_sanitized>)
  target_link_libraries(sanitized_model_tests PRIVATE test_support model_suites test_suites)

  # Some tests ask for too much memory. Tracing each allocation in full is slow.
  set(asan ENVIRONMENT ASAN_OPTIONS=allocator_may_return_null=1:malloc_context_size=4
                       TRUNKLINE_TEST_SLOW_CPU=1)
  add_sharded_test(sanitized_model SHARDS 7 FIRST_ONLY LABEL sanitize ${asan}
                   COMMAND sanitized_model_tests)
  add_sharded_test(sanitized_native SHARDS 4 LABEL sanitize ${asan} COMMAND sanitized_native_tests)
endif()

if(TRUNKLINE_SANITIZED_TESTS AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # The backward pass's waits under ThreadSanitizer. All else comes from the plain archive.
  add_copy(trunkline_host races -fsanitize=thread cpu/backward)
  add_copy(trunkline_cpu_${portable_isa} races -fsanitize=thread backward)
  add_executable(backward_races EXCLUDE_FROM_ALL support/plain_threads.cpp
    $<TARGET_OBJECTS:trunkline_host_races> $<TARGET_OBJECTS:trunkline_cpu_${portable_isa}_races>
    $<FILTER:$<TARGET_OBJECTS:cpu_suites>,INCLUDE,callers_test>
    $<FILTER:$<TARGET_OBJECTS:test_support>,EXCLUDE,allocations>)
  target_link_libraries(backward_races PRIVATE trunkline::trunkline GTest::gtest_main)
  target_link_options(backward_races PRIVATE -fsanitize=thread)
  add_dependencies(sanitized backward_races)
  add_sharded_test(backward_races SHARDS 1 LABEL sanitize ENVIRONMENT TRUNKLINE_ISA=${portable_isa}
                   COMMAND backward_races --gtest_filter=BackwardCallers.*)
endif()

find_program(QEMU_X86_64 qemu-x86_64)
if(QEMU_X86_64 AND TARGET trunkline_cpu_avx2)
  if(DEFINED runs_avx512 AND NOT runs_avx512)
    # This CPU has none itself, so the native tests have shown that no kernel needs it.
    add_sharded_test(without_avx512 SHARDS 1 LABEL emulated ENVIRONMENT TRUNKLINE_TEST_BEST_ISA=avx2
                     COMMAND ${QEMU_X86_64} -cpu Haswell,check=off $<TARGET_FILE:native_tests>
                             --gtest_filter=Cpu.Forcing*:Cpu.Finds*)
  else()
    add_emulated_test(without_avx512 avx2 ${QEMU_X86_64} -cpu Haswell,check=off)
  endif()
  add_emulated_test(without_avx baseline ${QEMU_X86_64} -cpu Nehalem)
endif()
