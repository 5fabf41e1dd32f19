option(TRUNKLINE_SANITIZED_TESTS "Add the target `sanitized`, and tests labelled `sanitize`" OFF)

if(CMAKE_CROSSCOMPILING)
  set(TRUNKLINE_GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's sources")
  set(BUILD_GMOCK OFF)
  add_subdirectory(${TRUNKLINE_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0 -w)
else()
  find_package(GTest REQUIRED)
endif()

# Objects that use GoogleTest. The time of a test goes into the library and the reference, so they
# need no optimisation, and then half of their compilation would go into its header.
function(add_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O0)
  if(name STREQUAL test_headers)
    target_precompile_headers(${name} PRIVATE <gtest/gtest.h> <cmath> <functional> <random> <thread>)
  else()
    target_precompile_headers(${name} REUSE_FROM test_headers)
  endif()
endfunction()

# Joins small sources of `target`, whose time would otherwise go into the same headers.
function(compile_as_one target group)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
endfunction()

# Compiles the sources of `target` again with `options`, as the objects of `target`_`suffix`. If a
# regular expression follows, only those that match it.
function(add_copy target suffix options)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  if(ARGN)
    list(FILTER sources INCLUDE REGEX ${ARGN})
  endif()
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
  set(copy ${target}_${suffix})
  add_library(${copy} OBJECT EXCLUDE_FROM_ALL ${sources})
  get_target_property(is_joined ${target} UNITY_BUILD)
  set_target_properties(${copy} PROPERTIES UNITY_BUILD ${is_joined} UNITY_BUILD_MODE GROUP)
  target_include_directories(${copy} PRIVATE $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
  target_compile_definitions(${copy} PRIVATE $<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>)
  target_compile_options(${copy} PRIVATE -O1 -g1 -UNDEBUG -w ${options}
                                         $<TARGET_PROPERTY:${target},COMPILE_OPTIONS>)
endfunction()

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_test_objects(test_headers ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)

set(isas)
foreach(isa baseline avx2 avx512 avx512bf16 neon neonfp16)
  if(TARGET trunkline_cpu_${isa})
    list(APPEND isas ${isa})
    add_test(NAME weak_symbols_${isa}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                     "-DOBJECTS=$<TARGET_OBJECTS:trunkline_cpu_${isa}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/cpp/weak_symbols.cmake)
  endif()
endforeach()
list(GET isas 0 portable_isa)

add_executable(example_shared_prompt ../examples/shared_prompt.cpp)
target_link_libraries(example_shared_prompt PRIVATE trunkline::trunkline)
add_test(NAME example COMMAND example_shared_prompt)

if(TRUNKLINE_INSTALL AND NOT SKBUILD AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME find_package
           COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DCXX=${CMAKE_CXX_COMPILER}
                   "-DGENERATOR=${CMAKE_GENERATOR}" -DCUDA_ROOT=${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/install/find_package.cmake)
endif()

if(TRUNKLINE_SANITIZED_TESTS)
  include(sanitize.cmake)
  add_sanitized_copy(example_shared_prompt)
  add_sanitized_program(sanitized_example $<TARGET_OBJECTS:example_shared_prompt_sanitized>
                        ${without_cuda})
  add_test(NAME sanitized_example COMMAND sanitized_example)
  set_tests_properties(sanitized_example PROPERTIES LABELS sanitize)
endif()

if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(cuda_model)
endif()
add_subdirectory(cpp)
if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(clang)
endif()
