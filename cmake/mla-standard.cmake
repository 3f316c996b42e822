# Asks for C++20 in every language that a user may compile the headers in. The installed package runs this too,
# because it depends on the user's version of CMake.
function(mla_require_cxx20 target)
  # CMake refuses a feature in a folder that has not enabled its language, if another folder has.
  set(features $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20> $<$<BOOL:$<HIP_COMPILER_ID>>:hip_std_20>)
  set(options "")
  if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
    list(APPEND features $<$<BOOL:$<CUDA_COMPILER_ID>>:cuda_std_20>)
  else()
    set(options $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>) # Debian 12's 3.25.1 does not know nvcc's flag
  endif()
  # BUILD_INTERFACE keeps this machine's answer out of the installed package.
  set_property(TARGET ${target} PROPERTY INTERFACE_COMPILE_FEATURES "$<BUILD_INTERFACE:${features}>")
  set_property(TARGET ${target} PROPERTY INTERFACE_COMPILE_OPTIONS "$<BUILD_INTERFACE:${options}>")
endfunction()
