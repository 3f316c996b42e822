# The wave simulator: the HIP code path through the host compiler. See docs/simulator.md.
find_package(Boost CONFIG COMPONENTS context)
if(NOT Boost_FOUND)
  message(WARNING "Boost.Context is missing, so the AMD kernels will not be simulated: run `scripts/install test`.")
  return()
endif()

option(MLA_SIM_SANITIZERS "Also run the simulated kernels under AddressSanitizer and UBSan" ON)
set(sanitized_configs_gfx942 fnuz_list mxfp4_table v4_positions)
set(sanitized_configs_gfx950 fn_q_fast v32_sparse v41_sparse)

# Optimised in every build type, and never instrumented: its memcpy calls are what a sanitizer checks.
add_library(mla_sim_machine STATIC machine/matrix.cpp machine/memory.cpp machine/runtime.cpp machine/scheduler.cpp)
target_include_directories(mla_sim_machine PUBLIC include)
target_link_libraries(mla_sim_machine PUBLIC mla::mla PRIVATE Boost::context mla_warnings)
target_compile_options(mla_sim_machine PRIVATE -O3)

add_library(mla_sim_inputs STATIC probe/inputs.cpp)
target_link_libraries(mla_sim_inputs PUBLIC mla_sim_machine PRIVATE mla_warnings)

# mla_simulate(<target> <gfx942|gfx950>)
# Makes a host program run its kernels on the simulator. -O1 is the quickest to compile and run together.
function(mla_simulate target chip)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/machine/chip.cpp)
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include)
  target_compile_definitions(${target} PRIVATE MLA_SIMULATOR __${chip}__)
  target_compile_options(${target} PRIVATE -O1)
  target_link_libraries(${target} PRIVATE mla_sim_machine)
endfunction()

# These tests take two thirds of the suite's time, and are about the schedule and the merge, which the chips have in
# common. Shared, each still runs for every config, on one chip or the other.
option(MLA_SIM_SHARE "Share the tests of the schedule between the two chips, and not run all on both" OFF)
string(JOIN : of_the_schedule Calls.* Schedule.* Splits.* Invariance.* CorruptOffsets.* KnownFaults.*Splits*
       KnownFaults.Workspace*)
set(share_of_gfx942 0)
set(share_of_gfx950 1)

foreach(chip gfx942 gfx950)
  mla_add_program(sim_machine_${chip} cpu block_test.cpp machine_test.cpp schedule_test.cpp teeth_test.cpp teeth_config.cpp)
  target_compile_definitions(sim_machine_${chip} PRIVATE MLA_MFMA_LAYOUTS="${CMAKE_CURRENT_SOURCE_DIR}/mfma_layouts.txt")
  target_link_libraries(sim_machine_${chip} PRIVATE mla_sim_inputs GTest::gtest_main)
  mla_simulate(sim_machine_${chip} ${chip})
  mla_add_gtest(sim.machine.${chip} sim_machine_${chip})

  mla_add_suite(suite_${chip} cpu SIMULATED CONFIGS ${MLA_TEST_CONFIGS})
  mla_simulate(suite_${chip} ${chip})
  mla_add_gtest(sim.suite.${chip} suite_${chip})
  set_tests_properties(sim.suite.${chip} PROPERTIES COST 100)
  if(MLA_SIM_SHARE)
    mla_add_gtest(sim.schedule.${chip} suite_${chip})
    set_tests_properties(sim.suite.${chip} PROPERTIES ENVIRONMENT "GTEST_FILTER=-${of_the_schedule}")
    set_tests_properties(sim.schedule.${chip} PROPERTIES COST 100 ENVIRONMENT
                         "GTEST_FILTER=${of_the_schedule};GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${share_of_${chip}}")
  endif()

  if(MLA_SIM_SANITIZERS)
    mla_add_suite(suite_${chip}_sanitized cpu SIMULATED CONFIGS ${sanitized_configs_${chip}})
    mla_simulate(suite_${chip}_sanitized ${chip})
    mla_sanitize(suite_${chip}_sanitized)
    mla_add_gtest(sim.sanitized.${chip} suite_${chip}_sanitized)
    set_tests_properties(sim.sanitized.${chip} PROPERTIES ENVIRONMENT "GTEST_FILTER=Brief.*:Corrupt*:Shapes.*")
  endif()
endforeach()

add_subdirectory(../audit audit)
