# Two programs that need clang's runtimes: rules.mk builds and runs them. Other compilers only give
# the linter a command for the sources here.
add_library(clang_only OBJECT EXCLUDE_FROM_ALL fuzzer.cpp portable_kernels.cpp)
target_link_libraries(clang_only PRIVATE test_objects)
target_include_directories(clang_only PRIVATE ${PROJECT_SOURCE_DIR}/src)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  return()
endif()

# The library's objects come first, since the linker keeps the first copy of an inline function.
# The sanitizers bring their own operator new.
function(add_instrumented_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HOST;KERNELS;LINK;SOURCES")
  add_copy(trunkline_host ${name} "${arg_HOST}")
  add_copy(trunkline_cpu_${portable_isa} ${name} "${arg_KERNELS}")
  add_executable(${name} EXCLUDE_FROM_ALL
    $<TARGET_OBJECTS:trunkline_host_${name}> $<TARGET_OBJECTS:trunkline_cpu_${portable_isa}_${name}>
    $<FILTER:$<TARGET_OBJECTS:test_support>,EXCLUDE,allocations>
    ${PROJECT_SOURCE_DIR}/src/cuda/absent.cpp portable_kernels.cpp ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE test_objects OpenMP::OpenMP_CXX Threads::Threads)
  target_link_options(${name} PRIVATE ${arg_LINK})
endfunction()

# Coverage of the kernels' loops would slow the search without steering it.
set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)
add_instrumented_program(fuzzer
  HOST ${checks} -fsanitize=fuzzer-no-link KERNELS ${checks} LINK ${checks} -fsanitize=fuzzer
  SOURCES fuzzer.cpp ../cpp/cases/random.cpp ../cpp/fuzz/attention.cpp ../cpp/fuzz/cache.cpp
          ../cpp/fuzz/mistakes.cpp ../cpp/fuzz/reading.cpp)

add_instrumented_program(race_tests
  HOST -fsanitize=thread KERNELS -fsanitize=thread LINK -fsanitize=thread
  SOURCES ../cpp/callers_test.cpp)
target_link_libraries(race_tests PRIVATE GTest::gtest_main)
