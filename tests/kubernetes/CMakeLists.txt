find_package(GTest REQUIRED)

add_executable(kubernetes_test allocation_test.cc offers_test.cc)
set_target_properties(kubernetes_test PROPERTIES UNITY_BUILD ON
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kubernetes_test PRIVATE gpuadmit_kubernetes GTest::gtest_main)
add_test(NAME kubernetes COMMAND kubernetes_test)
