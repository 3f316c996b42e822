# A project that enables neither C nor C++.
cmake_minimum_required(VERSION 3.25)
project(cuda_only LANGUAGES CUDA)

find_package(mla REQUIRED)
file(CONFIGURE OUTPUT main.cu CONTENT [[
#include <mla/core/numbers.hpp>
#include <thread>
int main() { std::thread([] {}).join(); }
]])
add_executable(consumer ${CMAKE_BINARY_DIR}/main.cu)
target_link_libraries(consumer PRIVATE mla::mla)
