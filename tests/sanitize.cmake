# Test programs with a copy of the library under ASan and UBSan. The sanitizers are for the library,
# so these programs link the same objects of the tests as the plain ones.
include(CheckCXXSourceRuns)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)

# These checks are a quarter of the time to compile a kernel. Kernels have no virtual functions, and
# ASan stops any access through a null, wrapped or overrun pointer.
set(kernel_sanitizers ${sanitizers} -fno-sanitize=null,object-size,pointer-overflow,vptr)

function(add_sanitized_copy target)
  add_copy(${target} sanitized "${sanitizers}" ${ARGN})
endfunction()

# Takes sources and objects. The library's come first, since the linker keeps the first copy of an
# inline function.
function(add_sanitized_program name)
  add_executable(${name} EXCLUDE_FROM_ALL ${sanitized_library} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
  target_link_options(${name} PRIVATE ${sanitizers})
  add_dependencies(sanitized ${name})
endfunction()

add_custom_target(sanitized)

add_sanitized_copy(trunkline_host)
set(sanitized_library $<TARGET_OBJECTS:trunkline_host_sanitized>)
foreach(isa IN LISTS isas)
  set(runs_${isa} ON)
  # The kernels that take longest to compile are no use to a CPU that cannot run them.
  if(isa MATCHES "^avx512")
    unset(runs_${isa})
    string(REGEX REPLACE "512$" "512vl" feature ${isa})
    check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"${feature}\"); }" runs_${isa})
  endif()
  if(runs_${isa})
    set(options ${kernel_sanitizers})
    # This check keeps the accumulators out of registers, and all instruction sets have one source.
    if(NOT isa STREQUAL portable_isa)
      list(APPEND options -fno-sanitize-address-use-after-scope)
    endif()
    add_copy(trunkline_cpu_${isa} sanitized "${options}")
    list(APPEND sanitized_library $<TARGET_OBJECTS:trunkline_cpu_${isa}_sanitized>)
  else()
    list(APPEND sanitized_library $<TARGET_OBJECTS:trunkline_cpu_${isa}>)
  endif()
endforeach()
set(without_cuda ${PROJECT_SOURCE_DIR}/src/cuda/absent.cpp)
