# FindGTest may choose shared libraries; the package's own targets are static, so a test program can be carried to
# another machine.
find_package(GTest CONFIG REQUIRED)

# Problems, buffers and the reference. A program that links this also gets a back end from mla_add_test_program.
add_library(mla_test_support STATIC support/buffer.cpp support/machine.cpp support/problem_make.cpp
                                    support/problem_run.cpp support/values.cpp)
target_include_directories(mla_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(mla_test_support PUBLIC mla::mla GTest::gtest_main PRIVATE mla_warnings)

# The shared suite, compiled once for all back ends. Its time goes into the support library and the kernels.
add_library(mla_suite OBJECT suite/accuracy.cpp suite/calls.cpp suite/corruption.cpp suite/errors.cpp
                             suite/faults.cpp suite/features.cpp suite/load.cpp suite/properties.cpp
                             suite/schedules.cpp suite/shapes.cpp suite/suite.cpp suite/two_caches.cpp)
target_link_libraries(mla_suite PUBLIC mla_test_support PRIVATE mla_warnings)
target_compile_options(mla_suite PRIVATE -O0)
set_target_properties(mla_suite PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")

# support/backend.hpp for each back end.
foreach(backend IN LISTS MLA_BACKENDS)
  add_library(mla_test_backend_${backend} OBJECT)
  if(backend STREQUAL "cpu")
    mla_add_sources(mla_test_backend_cpu cpu support/backend_cpu.cpp)
  else()
    mla_add_sources(mla_test_backend_${backend} ${backend} support/backend_gpu.cpp)
  endif()
  target_link_libraries(mla_test_backend_${backend} PRIVATE mla_test_support mla_warnings)
endforeach()

# mla_add_test_program(<target> <backend> [SIMULATED] [<source>...])
# A GoogleTest program with support/backend.hpp. SIMULATED, with backend cpu, gives the GPU's version of that to
# the host compiler; the caller links what stands in for the runtime.
function(mla_add_test_program target backend)
  cmake_parse_arguments(PARSE_ARGV 2 arg SIMULATED "" "")
  mla_add_program(${target} ${backend} ${arg_UNPARSED_ARGUMENTS})
  if(arg_SIMULATED)
    target_sources(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/support/backend_gpu.cpp)
  else()
    target_link_libraries(${target} PRIVATE mla_test_backend_${backend})
  endif()
  target_link_libraries(${target} PRIVATE mla_test_support)
  set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY Static)
endfunction()

# mla_sanitize(<target>)
# AddressSanitizer and UBSan. The target needs -O1 or less, or it is slow to compile.
function(mla_sanitize target)
  set(flags -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(${target} PRIVATE ${flags})
  target_link_options(${target} PRIVATE ${flags})
endfunction()

# Sets <variable> to the lines that instantiate one config, whose values are the other arguments.
function(mla_instance_of variable)
  set(values ${ARGN})
  if(values MATCHES "\\+([a-z0-9_]+)")
    list(APPEND fields EXTRA)
    list(APPEND values ${CMAKE_MATCH_1})
    list(TRANSFORM values REPLACE "\\+.*" "")
  endif()
  list(GET values 2 cache)
  if(EXISTS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/formats/${cache}.hpp)
    list(APPEND fields OWN_FORMAT)
    list(APPEND values "\"formats/${cache}.hpp\"")
  endif()
  set(text "#include \"${CMAKE_CURRENT_FUNCTION_LIST_DIR}/support/instance.cpp\"  // NOLINT\n")
  foreach(field value IN ZIP_LISTS fields values)
    set(text "#define TEST_${field} ${value}\n${text}#undef TEST_${field}\n")
  endforeach()
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

# mla_add_suite(<target> <backend> [SIMULATED] [CONFIGS <name>...])
# The shared suite over the named lines of support/configs.cmake, or over all of them.
function(mla_add_suite target backend)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" CONFIGS)
  mla_add_test_program(${target} ${backend} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${target} PRIVATE mla_suite)
  include(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/support/configs.cmake)
  if(arg_CONFIGS OR (backend STREQUAL "cuda" AND MLA_TEST_HOPPER_CONFIGS))
    list(APPEND configs ${hopper_configs})
  endif()
  if(NOT arg_CONFIGS AND backend IN_LIST MLA_ABSENT_GPUS)
    if(backend STREQUAL "cuda")
      # All but those whose kernels the audit compiles, give or take a constant or the table.
      list(FILTER configs EXCLUDE REGEX
           "^(bf16_list|fn_table|fnuz_list|fn_q_fast|mxfp4_list|v32_sparse|v32_wide|v4_positions|v4_both|v41_sparse) ")
    else()
      # The simulator runs them all. These have what the audit lacks: a cap, a window, positions, two caches, own formats.
      list(FILTER configs INCLUDE REGEX "^(mxfp4_table|window_list|v4_positions|v41_sparse|int8_list) ")
    endif()
  endif()

  set(unknown ${arg_CONFIGS})
  set(units "")
  set(count 0)
  foreach(config IN LISTS configs)
    separate_arguments(values UNIX_COMMAND "${config}")
    list(GET values 0 unit)
    list(REMOVE_ITEM unknown ${unit})
    if(arg_CONFIGS AND NOT unit IN_LIST arg_CONFIGS)
      continue()
    endif()
    if(MLA_TEST_UNITS)
      math(EXPR unit "${count} % ${MLA_TEST_UNITS}")
      math(EXPR count "${count} + 1")
    endif()
    mla_instance_of(text ${values})
    string(APPEND text_of_${unit} "${text}")
    list(APPEND units ${unit})
  endforeach()
  if(unknown)
    message(FATAL_ERROR "support/configs.cmake has no config named ${unknown}")
  endif()

  list(REMOVE_DUPLICATES units)
  string(REGEX REPLACE "^cpu$" cpp extension ${backend})
  string(REGEX REPLACE "^cuda$" cu extension ${extension})
  foreach(unit IN LISTS units)
    set(file ${CMAKE_CURRENT_BINARY_DIR}/${target}.units/${unit}.${extension})
    file(CONFIGURE OUTPUT ${file} CONTENT "${text_of_${unit}}" @ONLY)
    target_sources(${target} PRIVATE ${file})
  endforeach()
endfunction()

# mla_add_gtest(<name> <target>)
# CTest reports it as skipped if there was no device, which support/device_test.hpp prints.
function(mla_add_gtest name target)
  add_test(NAME ${name} COMMAND ${target} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "nothing can run here")
endfunction()

option(MLA_TEST_HOPPER_CONFIGS "Also build the CUDA suite for hopper_configs of test/support/configs.cmake" ON)
set(MLA_TEST_CONFIGS "" CACHE STRING "Build the suite for only these lines of test/support/configs.cmake")
# Half the time of a unit with one config goes into the headers, so with few cores few units are quickest.
set(MLA_TEST_UNITS "" CACHE STRING "Share a suite's configs among this many translation units, and not one each")
foreach(backend IN LISTS MLA_BACKENDS)
  mla_add_suite(suite_${backend} ${backend} CONFIGS ${MLA_TEST_CONFIGS})
  mla_add_gtest(suite.${backend} suite_${backend})
  if(NOT backend STREQUAL "cpu")
    # These run only where the others are skipped, and CTest lets a skip hide a failure.
    add_test(NAME suite.${backend}.no_device COMMAND suite_${backend} --gtest_brief=1 --gtest_filter=NoDevice.*)
  endif()
endforeach()

if("cpu" IN_LIST MLA_BACKENDS)
  include(compile/compilers.cmake)
  set_tests_properties(suite.cpu PROPERTIES COST 50) # CTest starts the longest first
  add_subdirectory(compile)
  add_subdirectory(docs)
  add_subdirectory(host)
  add_subdirectory(sim)
  add_subdirectory(formats)
  add_subdirectory(surface)
endif()

add_subdirectory(elementwise)
add_subdirectory(programs)
add_subdirectory(select)
if("cpu" IN_LIST MLA_BACKENDS)
  add_subdirectory(packaging)
endif()
