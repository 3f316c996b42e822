# Installs the headers and the package that find_package(mla) reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/mla)
# Every later version accepts what was written for an earlier one.
write_basic_package_version_file(${PROJECT_BINARY_DIR}/mla-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(TARGETS mla EXPORT mla-targets)
install(EXPORT mla-targets NAMESPACE mla:: DESTINATION ${package_dir})
install(FILES cmake/mla-config.cmake cmake/mla-standard.cmake ${PROJECT_BINARY_DIR}/mla-config-version.cmake
        DESTINATION ${package_dir})
install(DIRECTORY include/mla TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
