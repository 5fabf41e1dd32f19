find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# nanobind ignores STABLE_ABI before Python 3.12.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE
  bindings/array.cpp bindings/groups.cpp bindings/module.cpp bindings/options.cpp
  bindings/paged_cache.cpp bindings/records.cpp bindings/sequence_cache.cpp)
target_link_libraries(_core PRIVATE trunkline::trunkline)
target_compile_definitions(_core PRIVATE TL_VERSION="${PROJECT_VERSION}")
# Keeps our copy of the CUDA runtime apart from PyTorch's.
target_link_options(_core PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
install(TARGETS _core LIBRARY DESTINATION trunkline)
