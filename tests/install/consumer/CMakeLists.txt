# A user's project, which knows nothing of OpenMP, CUDA or C++20.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)

find_package(trunkline REQUIRED)
add_executable(consumer ../../../examples/shared_prompt.cpp)
target_link_libraries(consumer PRIVATE trunkline::trunkline)
