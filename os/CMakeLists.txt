add_library(gpuadmit_os STATIC cgroupfs.cc files.cc procfs.cc spawn.cc unix_socket.cc)
target_link_libraries(gpuadmit_os PRIVATE gpuadmit_values)
