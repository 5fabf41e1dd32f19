# Installs the headers, the static library and the files that find_package(trunkline) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(TRUNKLINE_HAS_CUDA)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_version ${CMAKE_CUDA_COMPILER_VERSION})
  target_link_libraries(trunkline PRIVATE $<INSTALL_INTERFACE:CUDA::cudart_static>)
else()
  set(cuda_version "")
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/trunkline)
configure_file(cmake/trunkline-config.cmake.in trunkline-config.cmake @ONLY)
write_basic_package_version_file(trunkline-config-version.cmake COMPATIBILITY SameMinorVersion)

install(DIRECTORY include/trunkline TYPE INCLUDE)
install(TARGETS trunkline EXPORT trunkline-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT trunkline-targets NAMESPACE trunkline:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/trunkline-config.cmake
              ${PROJECT_BINARY_DIR}/trunkline-config-version.cmake DESTINATION ${package_folder})
