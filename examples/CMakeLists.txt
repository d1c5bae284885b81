add_executable(cuda-worker cuda_worker.cc)
target_link_libraries(cuda-worker PRIVATE gpuadmit_values nvidia_headers ${CMAKE_DL_LIBS})
