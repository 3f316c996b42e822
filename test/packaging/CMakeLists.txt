# Builds and runs a user's project with each way of getting mla::mla.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)

# add_consumer(<project> <method> [<CMake option>...])
function(add_consumer project name)
  add_test(NAME packaging.${name}
           COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/${project}
                   ${CMAKE_CURRENT_BINARY_DIR}/${name} --build-generator ${CMAKE_GENERATOR}
                   --build-options -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DEXPECTED_VERSION=${PROJECT_VERSION}
                                   -DCHECKOUT=${PROJECT_SOURCE_DIR} -DCMAKE_PREFIX_PATH=${prefix} -DMETHOD=${name} ${ARGN}
                   --test-command consumer)
endfunction()

add_consumer(consumer add_subdirectory)
add_consumer(consumer FetchContent)
if(MLA_INSTALL)
  add_test(NAME packaging.clean COMMAND ${CMAKE_COMMAND} -E rm -rf ${prefix})
  add_test(NAME packaging.install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  set(gpu_options "")
  foreach(language CUDA HIP)
    if(CMAKE_${language}_COMPILER_LOADED)
      list(GET CMAKE_${language}_ARCHITECTURES 0 architecture)
      list(APPEND gpu_options -DWITH_${language}=ON -DCMAKE_${language}_COMPILER=${CMAKE_${language}_COMPILER}
                              -DCMAKE_${language}_ARCHITECTURES=${architecture})
    endif()
  endforeach()
  add_consumer(consumer find_package ${gpu_options} -DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE})
  set_tests_properties(packaging.clean packaging.install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(packaging.install PROPERTIES DEPENDS packaging.clean)
  set_tests_properties(packaging.find_package PROPERTIES FIXTURES_REQUIRED installed)
  if(CMAKE_CUDA_COMPILER_LOADED)
    add_consumer(cuda_only cuda_only ${gpu_options})
    set_tests_properties(packaging.cuda_only PROPERTIES FIXTURES_REQUIRED installed)
  endif()
endif()
