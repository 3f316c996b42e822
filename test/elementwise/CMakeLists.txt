# quantize, append, gather and merge. The tests are compiled once; entry_points.cpp binds them to a back end.
add_library(mla_elementwise_tests OBJECT append.cpp assertions.cpp decoding.cpp gather.cpp merge.cpp numbers.cpp quantize.cpp
                                         quantize_output.cpp)
target_link_libraries(mla_elementwise_tests PUBLIC mla_test_support PRIVATE mla_warnings)
target_compile_options(mla_elementwise_tests PRIVATE -O0)
set_target_properties(mla_elementwise_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")

foreach(backend IN LISTS MLA_BACKENDS)
  mla_add_test_program(elementwise_${backend} ${backend} entry_points.cpp)
  target_link_libraries(elementwise_${backend} PRIVATE mla_elementwise_tests)
  mla_add_gtest(elementwise.${backend} elementwise_${backend})
endforeach()

# These kernels are the same on both AMD targets.
if(COMMAND mla_simulate)
  mla_add_test_program(elementwise_gfx942 cpu SIMULATED entry_points.cpp)
  target_link_libraries(elementwise_gfx942 PRIVATE mla_elementwise_tests)
  mla_simulate(elementwise_gfx942 gfx942)
  # Many kernels run briefly, so nearly all the time is the compiler's.
  target_compile_options(elementwise_gfx942 PRIVATE -O0)
  if(MLA_SIM_SANITIZERS)
    mla_sanitize(elementwise_gfx942)
  endif()
  mla_add_gtest(sim.elementwise elementwise_gfx942)
endif()
