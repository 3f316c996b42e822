# What the examples and the benchmark share.
if("cpu" IN_LIST MLA_BACKENDS)
  mla_add_program(input_test cpu input.cpp)
  target_link_libraries(input_test PRIVATE GTest::gtest_main)
  target_compile_options(input_test PRIVATE -O0)
  mla_add_gtest(programs.input input_test)
endif()

# Every flag of scripts/demo and scripts/bench, which later versions must keep.
set(lengths ${CMAKE_CURRENT_BINARY_DIR}/lengths.txt)
file(CONFIGURE OUTPUT ${lengths} CONTENT "length\n70\n0\n")
set(flags --lengths ${lengths} --heads 3 --queries 2 --page-size 16)
if("cpu" IN_LIST MLA_BACKENDS AND MLA_BUILD_EXAMPLES)
  add_test(NAME programs.demo_flags COMMAND decode_cpu --format fp8 ${flags})
endif()
if("cpu" IN_LIST MLA_BACKENDS AND MLA_BUILD_BENCHMARKS)
  add_test(NAME programs.bench_flags COMMAND bench_cpu ${flags} --shape 9+2x5+7/2 --group uneven --splits 2
                                             --batch-invariant --replays 1 --benchmark_filter=custom)
  add_test(NAME programs.bench_no_match COMMAND bench_cpu --shape 1x8 --benchmark_filter=none)
  set_tests_properties(programs.bench_no_match PROPERTIES PASS_REGULAR_EXPRESSION "matches no workload")
endif()
