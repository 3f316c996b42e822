include("${CMAKE_CURRENT_LIST_DIR}/mla-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/mla-standard.cmake")
mla_require_cxx20(mla::mla)

# FindThreads needs C or C++. In a project of CUDA or HIP alone, the GPU's runtime brings the threads.
if(CMAKE_C_COMPILER_LOADED OR CMAKE_CXX_COMPILER_LOADED)
  include(CMakeFindDependencyMacro)
  find_dependency(Threads)
  set_property(TARGET mla::mla PROPERTY INTERFACE_LINK_LIBRARIES Threads::Threads)
endif()
