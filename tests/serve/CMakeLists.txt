find_package(GTest REQUIRED)

add_executable(serve_test back_off_test.cc model_test.cc)
set_target_properties(serve_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(serve_test PRIVATE
  gpuadmit_serve_policy gpuadmit_values PkgConfig::PROTOBUF GTest::gtest_main)
add_test(NAME serve COMMAND serve_test)
