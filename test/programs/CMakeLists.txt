# What the examples and the benchmark share.
if("cpu" IN_LIST MLA_BACKENDS)
  mla_add_program(input_test cpu input.cpp)
  target_link_libraries(input_test PRIVATE GTest::gtest_main)
  target_compile_options(input_test PRIVATE -O0)
  mla_add_gtest(programs.input input_test)
endif()
