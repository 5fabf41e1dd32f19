# One kernel source, compiled once per instruction set. src/cpu/dispatch.cpp picks one at run time.
function(trunkline_add_isa isa)
  add_library(trunkline_cpu_${isa} OBJECT src/cpu/kernel/kernels.cpp
                                          src/cpu/kernel/backward_kernels.cpp)
  target_include_directories(trunkline_cpu_${isa} PRIVATE include src)
  target_compile_definitions(trunkline_cpu_${isa} PRIVATE TL_ISA=${isa})
  target_compile_options(trunkline_cpu_${isa} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(trunkline_host_objects INTERFACE $<TARGET_OBJECTS:trunkline_cpu_${isa}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  trunkline_add_isa(neon)
  if(TRUNKLINE_ARM_FP16)
    trunkline_add_isa(neonfp16 -march=armv8.2-a+fp16)
    # Not the compiler's own macro, which -march=native would define for plain NEON too.
    target_compile_definitions(trunkline_cpu_neonfp16 PRIVATE TL_FP16_SCORES)
    target_compile_definitions(trunkline_host PRIVATE TL_HAS_NEONFP16)
  endif()
elseif(TRUNKLINE_ARM_FP16)
  message(FATAL_ERROR "TRUNKLINE_ARM_FP16 is on, but the build is for ${CMAKE_SYSTEM_PROCESSOR}. "
                      "Turn it off, or build for 64-bit Arm.")
else()
  trunkline_add_isa(baseline)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  # Haswell, the only such CPU without PREFETCHW, takes it for a no-op.
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  trunkline_add_isa(avx2 ${avx2_flags})
  trunkline_add_isa(avx512 ${avx512_flags})
  trunkline_add_isa(avx512bf16 ${avx512_flags} -mavx512bf16)
endif()
