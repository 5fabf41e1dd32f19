# The instruction tests again, for a real GPU: passing in both places shows that the model is true.
add_executable(gpu_instruction_tests)
# nvcc reads GoogleTest once for each architecture and each file, so the files are joined.
foreach(group portable_tests hopper_tests)
  list(TRANSFORM ${group} REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE lines)
  list(JOIN lines "" text)
  file(CONFIGURE OUTPUT ${group}.cu CONTENT "${text}")
  target_sources(gpu_instruction_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${group}.cu)
endforeach()
set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/portable_tests.cu
             PROPERTY COMPILE_OPTIONS ${TRUNKLINE_PORTABLE_CODE})
set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/hopper_tests.cu
             PROPERTY COMPILE_OPTIONS ${TRUNKLINE_HOPPER_CODE})
# Before 3.25.2, CMake does not know nvcc's flag for C++20.
set_target_properties(gpu_instruction_tests PROPERTIES CUDA_STANDARD_REQUIRED OFF)
target_compile_options(gpu_instruction_tests PRIVATE -std=c++20 -Xcompiler=-O0)
target_include_directories(gpu_instruction_tests PRIVATE . ${product_includes})
target_link_libraries(gpu_instruction_tests PRIVATE GTest::gtest_main)
add_test(NAME gpu_instructions COMMAND gpu_instruction_tests)
set_tests_properties(gpu_instructions PROPERTIES LABELS native)
