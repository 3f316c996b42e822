# The reference's judge, and what only the CPU back end has.
mla_add_program(host_test cpu cpu.cpp judge.cpp)
target_link_libraries(host_test PRIVATE GTest::gtest_main)
target_compile_options(host_test PRIVATE -O0)
mla_add_gtest(host host_test)

# suite.cpu runs the quickest instruction set. These run the others, and are skipped where the processor lacks one.
foreach(set portable avx2 avx512 avx512_bf16)
  add_test(NAME suite.cpu.${set} COMMAND suite_cpu --gtest_brief=1 --gtest_filter=Brief.*:Shapes.*:*Data.*:*Cache.*)
  set_tests_properties(suite.cpu.${set} PROPERTIES ENVIRONMENT "MLA_CPU_INSTRUCTIONS=${set};MLA_TEST_SIZE=small"
                                                   SKIP_REGULAR_EXPRESSION "MLA_CPU_INSTRUCTIONS: must be")
endforeach()

option(MLA_CPU_SANITIZERS "Also run the CPU back end under AddressSanitizer and UBSan" ON)
if(MLA_CPU_SANITIZERS)
  mla_add_suite(suite_cpu_sanitized cpu CONFIGS v32_list mxfp4_table bf16_sparse window_list v4_positions v41_sparse)
  target_compile_options(suite_cpu_sanitized PRIVATE -O1)
  mla_sanitize(suite_cpu_sanitized)
  # Its bf16 configs take the loop for AMX, on a stand-in for the instructions.
  target_include_directories(suite_cpu_sanitized BEFORE PRIVATE stand_in)
  mla_add_gtest(suite.cpu.sanitized suite_cpu_sanitized)
  # The last two configs differ only in how they read a row, and skip the tests of the schedule and the numbers.
  set_tests_properties(suite.cpu.sanitized PROPERTIES COST 50 ENVIRONMENT
                       "MLA_TEST_SIZE=small;GTEST_FILTER=Brief.*:Corrupt*:Shapes.*:Prop*:Two*:*_list:*_table:*/bf16_*")
endif()
