find_package(benchmark REQUIRED)

set(MLA_BENCH_CONFIGS bf16 fp8 fp8_fnuz fp8_fast fp8_fnuz_fast fp8_q_fast mxfp4 sparse
    CACHE STRING "The configs of bench/instance.cpp that the benchmark is built with")
set(MLA_BENCH_TABLES page_list block_table
    CACHE STRING "The tables that dense configs are built for: page_list serves page size 1, block_table the others")

# mla_add_bench_config(<target> <backend> <config> [MACRO=value...])
function(mla_add_bench_config target backend config)
  set(tables ${MLA_BENCH_TABLES})
  if(config STREQUAL "sparse")
    set(tables top_k)
  elseif(backend IN_LIST MLA_ABSENT_GPUS)
    set(tables block_table)
  endif()
  foreach(table IN LISTS tables)
    mla_add_instance(${target} ${backend} instance.cpp ${config}_${table} MLA_BENCH_CONFIG=${config}
                     MLA_BENCH_PAGING=${table} ${ARGN})
  endforeach()
endfunction()

# All but the kernels, for each back end.
add_library(bench_main STATIC main.cpp)
target_link_libraries(bench_main PUBLIC mla::mla benchmark::benchmark PRIVATE mla_warnings)
set_target_properties(bench_main PROPERTIES POSITION_INDEPENDENT_CODE ON)

foreach(backend IN LISTS MLA_BACKENDS)
  if(backend IN_LIST MLA_ABSENT_GPUS AND NOT MLA_COMPILE_CHECKS)
    continue()
  endif()
  add_library(bench_measure_${backend} OBJECT)
  mla_add_sources(bench_measure_${backend} ${backend} measure.cpp)
  target_link_libraries(bench_measure_${backend} PUBLIC bench_main PRIVATE mla_warnings)
  if(backend STREQUAL "cuda")
    find_package(CUDAToolkit REQUIRED)
    target_link_libraries(bench_measure_cuda PUBLIC CUDA::cublas)
  endif()

  mla_add_program(bench_${backend} ${backend})
  target_link_libraries(bench_${backend} PRIVATE bench_measure_${backend})
  foreach(config IN LISTS MLA_BENCH_CONFIGS)
    mla_add_bench_config(bench_${backend} ${backend} ${config})
  endforeach()
  list(GET MLA_BENCH_CONFIGS 0 config)
  set(page_sizes 1,64)
  if(backend IN_LIST MLA_ABSENT_GPUS)
    set(page_sizes 64)
  endif()
  mla_add_run(bench.${backend} bench_${backend} --config ${config} --shape 3x200,5x70q0-6+2x0 --queries 2
              --pad-to 0,9 --page-size ${page_sizes} --replays 1)

  mla_add_program(bench_select_${backend} ${backend} select.cpp)
  if(backend STREQUAL "cuda")
    target_link_libraries(bench_select_cuda PRIVATE CUDA::cublas)
  endif()
  mla_add_run(bench.select.${backend} bench_select_${backend} --shape 2x700q2+90 --k 64 --replays 1)
endforeach()

if("cpu" IN_LIST MLA_BACKENDS)
  mla_add_program(cache_accuracy cpu accuracy.cpp)
endif()

# scripts/tune sets these, with one back end, config and table. Each tile, as tokens_rows_waves_stages, is a
# program of its own, because some will not compile.
foreach(tile IN LISTS MLA_TUNE_TILES)
  string(REPLACE "_" ", " fields ${tile})
  mla_add_program(tune_${tile} ${MLA_BACKENDS})
  target_link_libraries(tune_${tile} PRIVATE bench_measure_${MLA_BACKENDS})
  mla_add_bench_config(tune_${tile} ${MLA_BACKENDS} ${MLA_BENCH_CONFIGS}
                       MLA_BENCH_TILE_FIELD=${MLA_TUNE_TARGET}_tile "MLA_BENCH_TILE=${fields}")
endforeach()
