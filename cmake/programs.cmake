# Builds one C++ source for any back end. A backend is cpu, cuda or hip.
option(MLA_WERROR "Treat warnings in this project's own programs as errors" OFF)
set(MLA_ABSENT_GPUS "" CACHE STRING "Back ends that nothing here can run: of their kernels, fewer are compiled")
option(MLA_COMPILE_CHECKS "Also compile each header alone, and the benchmarks and an example for absent GPUs" ON)

# Link a target of this project to mla_warnings.
add_library(mla_warnings INTERFACE)
target_compile_options(mla_warnings INTERFACE $<$<COMPILE_LANGUAGE:CXX,HIP>:-Wall -Wextra>
                                              $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12\\.")
  # GCC 12 sees an overlap in "literal" + std::string where there is none (its bug 105329).
  target_compile_options(mla_warnings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>
                                                $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wno-restrict>)
endif()
if(MLA_WERROR)
  target_compile_options(mla_warnings INTERFACE $<$<COMPILE_LANGUAGE:CXX,HIP>:-Werror>
                                                $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()

# mla_add_instance(<target> <backend> <source> <name> [MACRO=value...])
# Compiles <source> into <target> once more, with these macros defined: one config to a translation unit.
function(mla_add_instance target backend source name)
  set(extension_cpu cpp)
  set(extension_cuda cu)
  set(extension_hip hip)
  get_filename_component(source ${source} ABSOLUTE)
  set(content "")
  foreach(definition IN LISTS ARGN)
    string(REGEX REPLACE "^([A-Za-z0-9_]+)=" "\\1 " definition "${definition}")
    string(APPEND content "#define ${definition}\n")
  endforeach()
  string(APPEND content "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/${target}.units/${name}.${extension_${backend}})
  file(CONFIGURE OUTPUT ${unit} CONTENT "${content}" @ONLY)
  target_sources(${target} PRIVATE ${unit})
endfunction()

# mla_add_sources(<target> <backend> <source>...)
# A file has one language in CMake, so the GPU compilers get a generated file that includes it.
function(mla_add_sources target backend)
  foreach(source IN LISTS ARGN)
    if(backend STREQUAL "cpu")
      target_sources(${target} PRIVATE ${source})
    else()
      string(MAKE_C_IDENTIFIER ${source} name)
      mla_add_instance(${target} ${backend} ${source} ${name})
    endif()
  endforeach()
endfunction()

# mla_add_program(<target> <backend> [<source>...])
function(mla_add_program target backend)
  add_executable(${target})
  mla_add_sources(${target} ${backend} ${ARGN})
  target_link_libraries(${target} PRIVATE mla::mla mla_warnings)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

# mla_add_run(<name> <target> [<argument>...])
# A test that runs an example or a benchmark. They check themselves, and exit with 77 where there is no GPU.
function(mla_add_run name target)
  add_test(NAME ${name} COMMAND ${target} ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()
