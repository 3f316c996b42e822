cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(METHOD STREQUAL "find_package")
  find_package(mla 0.0.1 REQUIRED) # a project that names an earlier version must go on building
  if(NOT mla_VERSION STREQUAL EXPECTED_VERSION)
    message(FATAL_ERROR "found mla ${mla_VERSION}, not ${EXPECTED_VERSION}")
  endif()
elseif(METHOD STREQUAL "add_subdirectory")
  add_subdirectory(${CHECKOUT} mla)
else()
  include(FetchContent)
  FetchContent_Declare(mla SOURCE_DIR ${CHECKOUT})
  FetchContent_MakeAvailable(mla)
endif()

get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
if(NOT languages STREQUAL "CXX" OR TARGET mla_warnings OR CMAKE_BUILD_TYPE)
  message(FATAL_ERROR "mla must bring no language, program or build type of its own")
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE mla::mla)

add_subdirectory(gpu)
