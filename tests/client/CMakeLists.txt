set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# It has its own copy of the messages, as has a program that also calls the API directly.
add_executable(client-worker worker.cc $<TARGET_OBJECTS:gpuadmit_messages>)
target_link_libraries(client-worker PRIVATE gpuadmit::client PkgConfig::PROTOBUF Threads::Threads)

# The example in the docs, with the header where an installation has it.
set(page ${PROJECT_SOURCE_DIR}/docs/clients.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${text}")
set(example "${CMAKE_MATCH_1}")
file(CONFIGURE OUTPUT example.cc CONTENT "@example@" @ONLY)
file(CONFIGURE OUTPUT gpuadmit/client.h CONTENT "#include \"client/client.h\"\n")
add_executable(client-example ${CMAKE_CURRENT_BINARY_DIR}/example.cc)
target_include_directories(client-example PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(client-example PRIVATE gpuadmit::client)
