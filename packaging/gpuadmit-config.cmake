# find_package(gpuadmit) gives the target gpuadmit::client. It needs no other package.
include(${CMAKE_CURRENT_LIST_DIR}/gpuadmit-targets.cmake)
