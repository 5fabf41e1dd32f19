# The instruction tests again, for a real GPU: passing in both places shows that the model is true.
add_executable(gpu_instruction_tests ${instruction_tests})
target_compile_options(gpu_instruction_tests PRIVATE -std=c++20)  # CUDA_STANDARD needs CMake 3.25.2
target_include_directories(gpu_instruction_tests PRIVATE ${product_includes})
target_link_libraries(gpu_instruction_tests PRIVATE GTest::gtest_main)
add_test(NAME gpu_instructions COMMAND gpu_instruction_tests)
set_tests_properties(gpu_instructions PROPERTIES LABELS native)
