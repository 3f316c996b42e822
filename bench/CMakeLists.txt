find_package(benchmark REQUIRED)

set(MLA_BENCH_CONFIGS bf16 fp8 fp8_fnuz fp8_fast fp8_fnuz_fast mxfp4 sparse
    CACHE STRING "The configs of bench/instance.cpp that the benchmark is built with")

add_library(bench_main OBJECT main.cpp)
target_link_libraries(bench_main PUBLIC mla::mla mla_warnings benchmark::benchmark)
set_target_properties(bench_main PROPERTIES POSITION_INDEPENDENT_CODE ON)

foreach(backend IN LISTS MLA_BACKENDS)
  mla_add_program(bench_${backend} ${backend} measure.cpp)
  target_link_libraries(bench_${backend} PRIVATE bench_main)
  foreach(config IN LISTS MLA_BENCH_CONFIGS)
    mla_add_instance(bench_${backend} ${backend} instance.cpp ${config} MLA_BENCH_CONFIG=${config})
  endforeach()
endforeach()
