cmake_minimum_required(VERSION 3.22)
project(gpuadmit VERSION 0.2.0 LANGUAGES C CXX
        DESCRIPTION "Admission control for GPU memory on one host")

option(GPUADMIT_WERROR "Treat warnings as errors" OFF)
option(GPUADMIT_SANITIZE "Build everything with ASan and UBSan" OFF)
option(GPUADMIT_SANITIZE_THREADS "Build everything with TSan" OFF)
option(GPUADMIT_STATIC_CLI "Link gpuadmit statically, which needs gRPC's static libraries" ON)
option(GPUADMIT_TESTS "Build the tests and the benchmark" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(core)
add_subdirectory(os)
add_subdirectory(proto)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(examples)
if(GPUADMIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)
