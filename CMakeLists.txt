cmake_minimum_required(VERSION 3.25)

file(STRINGS include/mla/version.hpp version REGEX "^#define MLA_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version "." version)
project(mla VERSION ${version} DESCRIPTION "Multi-head latent attention decode kernels" LANGUAGES CXX)

option(MLA_INSTALL "Install the headers and the CMake package" ${PROJECT_IS_TOP_LEVEL})
option(MLA_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MLA_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(MLA_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)
include(cmake/mla-standard.cmake)
find_package(Threads REQUIRED)

add_library(mla INTERFACE)
add_library(mla::mla ALIAS mla)
target_include_directories(mla INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
mla_require_cxx20(mla)
target_link_libraries(mla INTERFACE $<BUILD_INTERFACE:Threads::Threads>) # mla-config.cmake adds it after an install

if(MLA_INSTALL)
  include(cmake/install.cmake)
endif()

if(MLA_BUILD_TESTS OR MLA_BUILD_EXAMPLES OR MLA_BUILD_BENCHMARKS)
  include(cmake/backends.cmake)
  include(cmake/programs.cmake)
  enable_testing()
endif()
if(MLA_BUILD_TESTS)
  add_subdirectory(test)
endif()
if(MLA_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(MLA_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
