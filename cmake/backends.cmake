# Finds the compilers for this project's own programs, and lists them in MLA_BACKENDS: cpu, cuda and hip.
include(CheckLanguage)

option(MLA_CPU "Build programs for the CPU" ON)
set(MLA_CUDA AUTO CACHE STRING "Build programs with CUDA: ON, OFF, or AUTO for where it is found")
set(MLA_HIP AUTO CACHE STRING "Build programs with HIP: ON, OFF, or AUTO for where it is found")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_HIP_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# A macro, because a language must be enabled at file scope.
macro(mla_try_language language)
  if(MLA_${language} STREQUAL "AUTO")
    check_language(${language})
  endif()
  if(MLA_${language} AND (CMAKE_${language}_COMPILER OR NOT MLA_${language} STREQUAL "AUTO"))
    enable_language(${language})
    string(TOLOWER ${language} backend)
    list(APPEND MLA_BACKENDS ${backend})
  endif()
endmacro()

set(MLA_BACKENDS "")
if(MLA_CPU)
  list(APPEND MLA_BACKENDS cpu)
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
endif()
mla_try_language(CUDA)

if(GPU_TARGETS)
  set(CMAKE_HIP_ARCHITECTURES ${GPU_TARGETS})
elseif(NOT DEFINED CMAKE_HIP_ARCHITECTURES)
  set(CMAKE_HIP_ARCHITECTURES gfx942)
  set(try_gfx950 ON)
endif()
mla_try_language(HIP)
if("hip" IN_LIST MLA_BACKENDS AND try_gfx950)
  # ROCm 6 does not know it.
  execute_process(COMMAND ${CMAKE_HIP_COMPILER} --target=amdgcn-amd-amdhsa -mcpu=gfx950 -nogpulib -E -x c /dev/null
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
  if(NOT refused)
    list(APPEND CMAKE_HIP_ARCHITECTURES gfx950)
  endif()
endif()

message(STATUS "mla: building programs for ${MLA_BACKENDS}")
