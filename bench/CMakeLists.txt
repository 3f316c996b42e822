find_package(benchmark REQUIRED)

set(MLA_BENCH_CONFIGS bf16 fp8 fp8_fnuz fp8_fast fp8_fnuz_fast fp8_q_fast mxfp4 sparse
    CACHE STRING "The configs of bench/instance.cpp that the benchmark is built with")

# All but the kernels, for each back end.
add_library(bench_main STATIC main.cpp)
target_link_libraries(bench_main PUBLIC mla::mla benchmark::benchmark PRIVATE mla_warnings)
set_target_properties(bench_main PROPERTIES POSITION_INDEPENDENT_CODE ON)

foreach(backend IN LISTS MLA_BACKENDS)
  add_library(bench_measure_${backend} OBJECT)
  mla_add_sources(bench_measure_${backend} ${backend} measure.cpp)
  target_link_libraries(bench_measure_${backend} PUBLIC bench_main PRIVATE mla_warnings)

  mla_add_program(bench_${backend} ${backend})
  target_link_libraries(bench_${backend} PRIVATE bench_measure_${backend})
  foreach(config IN LISTS MLA_BENCH_CONFIGS)
    mla_add_instance(bench_${backend} ${backend} instance.cpp ${config} MLA_BENCH_CONFIG=${config})
  endforeach()
  list(GET MLA_BENCH_CONFIGS 0 config)
  mla_add_run(bench.${backend} bench_${backend} --config ${config} --shape 3x200 --queries 2 --replays 1)
endforeach()

if("cpu" IN_LIST MLA_BACKENDS)
  mla_add_program(cache_accuracy cpu accuracy.cpp)
endif()

# scripts/tune sets these, with one back end and one config. Each tile, as tokens_rows_waves_stages, is a program
# of its own, because some will not compile.
foreach(tile IN LISTS MLA_TUNE_TILES)
  string(REPLACE "_" ", " fields ${tile})
  mla_add_program(tune_${tile} ${MLA_BACKENDS})
  target_link_libraries(tune_${tile} PRIVATE bench_measure_${MLA_BACKENDS})
  mla_add_instance(tune_${tile} ${MLA_BACKENDS} instance.cpp instance MLA_BENCH_CONFIG=${MLA_BENCH_CONFIGS}
                   MLA_BENCH_TILE_FIELD=${MLA_TUNE_TARGET}_tile "MLA_BENCH_TILE=${fields}")
endforeach()
