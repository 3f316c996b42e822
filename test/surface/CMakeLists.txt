# Programs as users write them. They stand for code and data that exist elsewhere, so add to these files and change
# nothing in them: if one fails, the library broke a promise.
mla_add_program(surface cpu host.cpp stored.cpp)
target_link_libraries(surface PRIVATE GTest::gtest_main)
target_compile_options(surface PRIVATE -O0)
mla_add_gtest(surface.host surface)

foreach(compiler IN LISTS compilers)
  if(NOT compiler STREQUAL "cpu")
    add_test(NAME surface.${compiler} COMMAND ${compiler_${compiler}} ${CMAKE_CURRENT_SOURCE_DIR}/gpu.cpp)
  endif()
endforeach()

# Two translation units that hold the same kernels, each beside the vendor's half-precision headers.
foreach(backend IN LISTS MLA_BACKENDS)
  if(NOT backend STREQUAL "cpu")
    mla_add_program(neighbours_${backend} ${backend})
    mla_add_instance(neighbours_${backend} ${backend} neighbours.cpp first TEST_MAIN=1)
    mla_add_instance(neighbours_${backend} ${backend} neighbours.cpp second TEST_MAIN=0)
    add_test(NAME surface.neighbours.${backend} COMMAND neighbours_${backend})
  endif()
endforeach()

# The caches of DeepSeek V4 and V4.1, and the indexer.
mla_add_sources(surface cpu models.cpp indexer.cpp)

if("cuda" IN_LIST compilers)
  add_test(NAME surface.tiles COMMAND ${compiler_cuda} ${CMAKE_CURRENT_SOURCE_DIR}/tiles.cpp)
endif()

# The front end of one compiler is enough for names that both have.
add_test(NAME surface.gpu_blocks COMMAND ${compiler_amd} ${CMAKE_CURRENT_SOURCE_DIR}/gpu_blocks.cpp)
