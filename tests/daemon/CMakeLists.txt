find_package(GTest REQUIRED)

add_executable(daemon_test
  coordinator_test.cc devices_test.cc main.cc outbox_test.cc process_test.cc requests_test.cc
  settings_test.cc store_test.cc usage_test.cc)
# One folder below the build's root, like bin/, so that it finds the simulated machines.
set_target_properties(daemon_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(daemon_test PRIVATE gpuadmit_daemon GTest::gtest)
add_dependencies(daemon_test nvml_stand_in cuda_stand_in)
add_test(NAME daemon COMMAND daemon_test)

add_executable(nvml_memory_test nvml_memory_test.cc)
target_link_options(nvml_memory_test PRIVATE "LINKER:--export-dynamic-symbol=nvml*")
target_link_libraries(nvml_memory_test PRIVATE gpuadmit_daemon GTest::gtest_main)
add_test(NAME nvml_memory COMMAND nvml_memory_test)
