set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(linked linked.cc)
add_dependencies(linked cuda_stand_in nvml_stand_in)
target_link_directories(linked PRIVATE $<TARGET_FILE_DIR:cuda_stand_in>)
target_link_libraries(linked PRIVATE nvidia_headers Threads::Threads
                      -l:libcuda.so.1 -l:libnvidia-ml.so.1)

add_library(interposer MODULE interposer.cc)
target_link_libraries(interposer PRIVATE ${CMAKE_DL_LIBS})
