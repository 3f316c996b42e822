# Tests that only run a compiler's front end.

# Every header compiles alone. CUB takes three quarters of nvcc's time, and only arch/ names it.
file(CONFIGURE OUTPUT without_cub/cub/warp/warp_scan.cuh CONTENT "namespace cub { template <class> class WarpScan; }\n")
set(empty ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
file(CONFIGURE OUTPUT ${empty} CONTENT "\n")
file(GLOB_RECURSE headers RELATIVE ${include} CONFIGURE_DEPENDS ${include}/mla/*.hpp)
foreach(header IN LISTS headers)
  set(flags "")
  if(header MATCHES "/nvidia/")
    set(compiler cuda)
  elseif(header MATCHES "/sm90/|launch/dependent")
    set(compiler cuda)
    set(flags -I${CMAKE_CURRENT_BINARY_DIR}/without_cub)
  elseif(header MATCHES "^mla/(arch|schedule|mainloop|launch|block|kernel|device)/")
    set(compiler amd)
  else()
    set(compiler cpu)
  endif()
  if(MLA_COMPILE_CHECKS AND compiler IN_LIST compilers)
    add_test(NAME alone.${header} COMMAND ${compiler_${compiler}} ${flags} -include ${header} ${empty})
  endif()
endforeach()

# The examples that are not built where they could not run.
foreach(example decode custom_tile fused_kernel)
  set(source ${PROJECT_SOURCE_DIR}/examples/${example}.cpp)
  if("cuda" IN_LIST MLA_ABSENT_GPUS AND compiler_cuda)
    add_test(NAME compile.example.${example}.cuda COMMAND ${compiler_cuda} --fdevice-syntax-only ${source})
  endif()
  if("hip" IN_LIST MLA_ABSENT_GPUS AND compiler_hip)
    add_test(NAME compile.example.${example}.hip COMMAND ${compiler_hip} ${source})
  endif()
endforeach()

add_test(NAME compile.hygiene COMMAND ${CMAKE_COMMAND} -DINCLUDE=${include} -P ${CMAKE_CURRENT_SOURCE_DIR}/hygiene.cmake)

add_test(NAME compile.no_exceptions_or_rtti
         COMMAND ${compiler_cpu} -fno-exceptions -fno-rtti ${PROJECT_SOURCE_DIR}/test/packaging/consumer/main.cpp)

add_test(NAME compile.fast_math COMMAND ${compiler_cpu} -ffast-math -include mla/mla.hpp ${empty})
set_tests_properties(compile.fast_math PROPERTIES PASS_REGULAR_EXPRESSION "error[^\n]*add -fno-finite-math-only")

add_test(NAME compile.seams.gfx950 COMMAND ${compiler_amd} ${CMAKE_CURRENT_SOURCE_DIR}/seams.cpp)
add_test(NAME compile.seams.gfx942 COMMAND ${compiler_amd} -U__gfx950__ -D__gfx942__ ${CMAKE_CURRENT_SOURCE_DIR}/seams.cpp)

# impossible(<name> <compiler> <members> <sentence>)
# The first error for a config with these members must hold the sentence.
function(impossible name compiler members sentence)
  if(NOT compiler IN_LIST compilers)
    return()
  endif()
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "${members};\n")
  add_test(NAME impossible.${name}
           COMMAND ${compiler_${compiler}} -I${CMAKE_CURRENT_BINARY_DIR} "-DTEST_MEMBERS=<${name}.inc>"
                   ${CMAKE_CURRENT_SOURCE_DIR}/impossible.cpp)
  set_tests_properties(impossible.${name} PROPERTIES PASS_REGULAR_EXPRESSION "error[^\n]*${sentence}")
endfunction()

add_test(NAME impossible.control COMMAND ${compiler_cpu} ${CMAKE_CURRENT_SOURCE_DIR}/impossible.cpp)

set(int "static constexpr int")
impossible(query cpu "using query = float" "Config::query must be bf16, fp16 or an fp8 type")
impossible(cache cpu "using cache = float" "Config::cache must be bf16, fp16, an fp8 type, mxfp4, ds_v32")
impossible(paging cpu "using paging = int" "Config::paging must be page_list, block_table, top_k or top_k_positions")
impossible(output cpu "using output = fp8_e4m3fn" "Config::output must be bf16, fp16 or float")
impossible(mixed_halves cpu "using query = fp16" "A 16-bit query and a 16-bit cache must have the same type")
impossible(latent cpu "${int} latent = 384" "Config::latent must be 256 or 512")
impossible(rope cpu "${int} rope = 48" "Config::rope must be 0, 32 or 64")
impossible(heads cpu "${int} heads = 257" "Config::heads must be mla::dynamic or from 1 to 256")
impossible(page_size cpu "${int} page_size = 0" "Config::page_size must be mla::dynamic or at least 1")
impossible(splits cpu "${int} splits = 1025" "Config::splits must be mla::dynamic, mla::automatic or from 1 to 1024")
impossible(v4_rope cpu "using cache = ds_v4" "needs Config::latent = 512 and Config::rope = 0")
impossible(sparse_window cpu "using paging = top_k; static constexpr bool sliding_window = true" "Config::sliding_window needs")
impossible(extra_dense cpu "using extra_cache = bf16" "Config::extra_cache needs top_k paging")
impossible(extra_format cpu "using paging = top_k; using extra_cache = ds_v32" "Config::extra_cache must be void")
impossible(extra_fp16 cpu "using query = fp16; using paging = top_k; using cache = ds_v41; using extra_cache = ds_v41_fp4; ${int} rope = 0"
           "Caches of two formats need a bf16 or fp8 query")
impossible(interleave cpu "${int} shard_interleave = 0" "Config::shard_interleave must be mla::dynamic or at least 1")

# Formats that no back end reads.
set(variant "using cache = test::variant")
impossible(format_widen cpu "${variant}<test::without_widen, bf16>" "Config::cache must be a format with every member")
impossible(format_block cpu "${variant}<fp8_e4m3fn, fp8_e4m3fn, float, 128, true>" "scale_block must be a multiple of 8 that divides")
impossible(format_small_block cpu "${variant}<fp8_e4m3fn, bf16, float, 4>" "scale_block must be a multiple of 8 that divides")

# Formats that the CPU reads, in test/formats/round_trip.cpp, and CDNA does not.
set(refusal "On CDNA a cache must hold")
impossible(cdna_floats_per_64 amd "${variant}<fp8_e4m3fn, bf16, float, 64>" "${refusal}")
impossible(cdna_floats_into_rope amd "${variant}<fp8_e4m3fn, fp8_e4m3fn, float, 96, true>" "${refusal}")
impossible(cdna_bf16_scales amd "${variant}<fp8_e4m3fn, bf16, bf16, 128>" "${refusal}")
impossible(cdna_e8m0_per_16 amd "${variant}<fp8_e4m3fn, fp8_e4m3fn, e8m0, 16, true>" "${refusal}")
impossible(cdna_fp16_rope amd "${variant}<fp8_e4m3fn, fp16>" "${refusal}")
impossible(cdna_scaled_bf16 amd "${variant}<bf16, bf16, float, 128>" "${refusal}")
impossible(cdna_int16 amd "${variant}<test::int16, test::int16>" "${refusal}")

# And those that Hopper does not.
set(refusal "On sm_90a a cache must hold")
impossible(hopper_floats_per_64 cuda "${variant}<fp8_e4m3fn, bf16, float, 64>" "${refusal}")
impossible(hopper_e8m0_over_fp8 cuda "${variant}<fp8_e4m3fn, bf16, e8m0, 64>" "${refusal}")
impossible(hopper_two_types cuda "${variant}<fp8_e4m3fn, bf16>" "${refusal}")
impossible(hopper_int4 cuda "${variant}<test::int4x2, test::int4x2, e8m0, 32, true>" "${refusal}")
impossible(hopper_scaled_bf16 cuda "${variant}<bf16, bf16, float, 128>" "${refusal}")

set(call "static void call() { (void)")
impossible(append_input cpu "${call} cpu::append(append_args<default_config, double>{}); }" "append reads bf16, fp16 or float")
impossible(merge_type cpu "${call} cpu::merge(merge_args<fp8_e4m3fn>{}); }" "merge takes bf16, fp16 or float")
impossible(quantize_input cpu "${call} cpu::quantize(quantize_args<int, fp8_e4m3fn>{}); }" "quantize reads bf16, fp16 or float")
impossible(quantize_output cpu "${call} cpu::quantize(quantize_args<float, bf16>{}); }" "quantize writes fp8_e4m3fn or")
impossible(pointer_cast cpu "${call} pointer_cast<bf16>(new float); }" "pointer_cast needs two types of the same size")

set(tile "static constexpr tile")
impossible(cdna_rows amd "${tile} gfx942_tile{.rows = 24}" "A CDNA tile must have [^\n]* rows")
impossible(cdna_tokens amd "${tile} gfx950_tile{.tokens = 48}" "A CDNA tile must have [^\n]* tokens")
impossible(cdna_waves amd "${tile} gfx942_tile{.waves = 3}" "A CDNA tile must have [^\n]* waves")
impossible(cdna_stages amd "${tile} gfx950_tile{.stages = 9}" "A CDNA tile must have [^\n]* stages")
impossible(cdna_memory amd "${tile} gfx950_tile{.tokens = 128, .stages = 4}" "does not fit in LDS")
impossible(hopper_rows cuda "${tile} sm_90a_tile{.rows = 24}" "An sm_90a tile must have [^\n]* rows")
impossible(hopper_tokens cuda "${tile} sm_90a_tile{.tokens = 40}" "An sm_90a tile must [^\n]* tokens")
impossible(hopper_waves cuda "${tile} sm_90a_tile{.waves = 3}" "An sm_90a tile must have [^\n]* waves")
impossible(hopper_memory cuda "${tile} sm_90a_tile{.stages = 99}" "must fit in [^\n]* shared memory")
