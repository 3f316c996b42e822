# Commands that only run a compiler's front end: compiler_<name> for each name in `compilers`. The AMD code goes
# through the host compiler and the simulator's headers, which is several times as fast as a HIP compiler.
set(include ${PROJECT_SOURCE_DIR}/include)
set(host ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -Wall -Wextra -Werror -Wfatal-errors)
set(compiler_cpu ${host} -I${include})
set(compiler_amd ${host} -DMLA_SIMULATOR -D__gfx950__ -I${PROJECT_SOURCE_DIR}/test/sim/include -I${include})
set(compilers cpu amd)
if("cuda" IN_LIST MLA_BACKENDS AND CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA")
  set(compiler_cuda ${CMAKE_CUDA_COMPILER} -std=c++20 -x cu -arch=sm_90a -ptx -o /dev/null -Werror=all-warnings
                    -Xcudafe=--error_limit=1 -I${include})
  list(APPEND compilers cuda)
endif()
if("hip" IN_LIST MLA_BACKENDS)
  separate_arguments(flags UNIX_COMMAND "${CMAKE_HIP_FLAGS}")
  list(GET CMAKE_HIP_ARCHITECTURES -1 chip)
  set(compiler_hip ${CMAKE_HIP_COMPILER} ${flags} -std=c++20 -x hip --offload-arch=${chip} -fsyntax-only -Wall -Wextra
                   -Werror -Wno-unused-command-line-argument -I${include})
endif()
