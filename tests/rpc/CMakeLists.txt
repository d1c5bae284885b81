find_package(GTest REQUIRED)

add_executable(rpc_test rpc_test.cc)
set_target_properties(rpc_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(rpc_test PRIVATE gpuadmit_daemon GTest::gtest_main)
add_test(NAME rpc COMMAND rpc_test)
