# The instruction tests again, for a real GPU: passing in both places shows that the model is true.
add_executable(gpu_instruction_tests ${instruction_tests})
set_property(SOURCE ${portable_tests} PROPERTY COMPILE_OPTIONS ${TRUNKLINE_PORTABLE_CODE})
# Before 3.25.2, CMake does not know nvcc's flag for C++20.
set_target_properties(gpu_instruction_tests PROPERTIES CUDA_STANDARD_REQUIRED OFF)
target_compile_options(gpu_instruction_tests PRIVATE -std=c++20)
target_include_directories(gpu_instruction_tests PRIVATE ${product_includes})
target_link_libraries(gpu_instruction_tests PRIVATE GTest::gtest_main)
add_test(NAME gpu_instructions COMMAND gpu_instruction_tests)
set_tests_properties(gpu_instructions PROPERTIES LABELS native)
