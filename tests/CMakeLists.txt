if(CMAKE_CROSSCOMPILING)
  set(TRUNKLINE_GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "GoogleTest's sources")
  set(BUILD_GMOCK OFF)
  add_subdirectory(${TRUNKLINE_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0 -w)
else()
  find_package(GTest REQUIRED)
  add_subdirectory(cuda_model)
endif()

add_subdirectory(cpp)

add_executable(example_shared_prompt ../examples/shared_prompt.cpp)
target_link_libraries(example_shared_prompt PRIVATE trunkline::trunkline)
add_test(NAME example COMMAND example_shared_prompt)

foreach(isa baseline avx2 avx512 avx512bf16 neon neonfp16)
  if(TARGET trunkline_cpu_${isa})
    add_test(NAME weak_symbols_${isa}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                     "-DOBJECTS=$<TARGET_OBJECTS:trunkline_cpu_${isa}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/cpp/weak_symbols.cmake)
  endif()
endforeach()
