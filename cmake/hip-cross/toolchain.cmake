# Compiles and links for gfx942 and gfx950 on Debian 12 with no ROCm, from Debian's clang 22 and HIP 5.2 headers and
# the ROCm device libraries. That HIP runtime is too old to run the programs: with an AMD GPU, use your own ROCm.
#
# `scripts/install hip-cross` installs all of it. MLA_ROCM_DEVICE_LIBS, in the environment, names another prefix.
find_path(MLA_AMDGCN_BITCODE ocml.bc PATHS ENV MLA_ROCM_DEVICE_LIBS $ENV{HOME}/.cache/mla/rocm-device-libs
          PATH_SUFFIXES lib/amdgcn/bitcode NO_DEFAULT_PATH)
if(NOT MLA_AMDGCN_BITCODE)
  message(FATAL_ERROR "The ROCm device libraries are missing: run `scripts/install hip-cross`.")
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES MLA_AMDGCN_BITCODE)

set(CMAKE_HIP_COMPILER clang++-22)
set(CMAKE_HIP_COMPILER_ROCM_ROOT ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_HIP_FLAGS_INIT
    "--rocm-path=/usr --rocm-device-lib-path=${MLA_AMDGCN_BITCODE} -include ${CMAKE_CURRENT_LIST_DIR}/hip52_compat.h")
