# Builds and runs a user's project with each way of getting mla::mla.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)

function(add_consumer name)
  add_test(NAME packaging.${name}
           COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/consumer
                   ${CMAKE_CURRENT_BINARY_DIR}/${name} --build-generator ${CMAKE_GENERATOR}
                   --build-options -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DEXPECTED_VERSION=${PROJECT_VERSION}
                                   -DCHECKOUT=${PROJECT_SOURCE_DIR} -DCMAKE_PREFIX_PATH=${prefix} -DMETHOD=${name}
                   --test-command consumer)
endfunction()

add_consumer(add_subdirectory)
add_consumer(FetchContent)
if(MLA_INSTALL)
  add_test(NAME packaging.clean COMMAND ${CMAKE_COMMAND} -E rm -rf ${prefix})
  add_test(NAME packaging.install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_consumer(find_package)
  set_tests_properties(packaging.clean packaging.install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(packaging.install PROPERTIES DEPENDS packaging.clean)
  set_tests_properties(packaging.find_package PROPERTIES FIXTURES_REQUIRED installed)
endif()
