# The audit itself is scripts/audit. This tests how it reads assembly.
find_package(Python3 3.11 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME audit.analysis COMMAND Python3::Interpreter -B -m unittest audit.test_analysis
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/test)
endif()
