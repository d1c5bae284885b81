find_package(GTest REQUIRED)

# core/ under ASan and UBSan, unless the whole build has a sanitizer.
# One translation unit keeps it cheap.
if(GPUADMIT_SANITIZE OR GPUADMIT_SANITIZE_THREADS)
  add_library(sanitized_core INTERFACE)
  target_link_libraries(sanitized_core INTERFACE
    gpuadmit_core gpuadmit_values $<TARGET_OBJECTS:gpuadmit_values>)
else()
  get_target_property(values gpuadmit_values SOURCES)
  get_target_property(sources gpuadmit_core SOURCES)
  list(APPEND sources ${values})
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/core/)
  add_library(sanitized_core STATIC ${sources})
  set_target_properties(sanitized_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(sanitized_core PRIVATE _GLIBCXX_ASSERTIONS FMT_HEADER_ONLY)
  target_compile_options(sanitized_core PUBLIC ${GPUADMIT_SANITIZERS} -O0 -g1)
  target_link_options(sanitized_core PUBLIC ${GPUADMIT_SANITIZERS})
  target_link_libraries(sanitized_core PRIVATE tomlplusplus::tomlplusplus)
endif()

add_executable(core_test
  account_test.cc cgroup_test.cc classes_test.cc device_kinds_test.cc health_test.cc
  ledger_test.cc hold_test.cc fair_share_test.cc shared_host_test.cc stopping_test.cc
  queue_test.cc growth_test.cc quota_test.cc recall_test.cc toml_test.cc values_test.cc)
set_target_properties(core_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(core_test PRIVATE sanitized_core GTest::gtest_main)
add_test(NAME core COMMAND core_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# The long run is on the core as it ships. A shorter one, on other seeds, is under the sanitizers.
add_library(simulation OBJECT
  simulation/auditor.cc simulation/book.cc simulation/episode.cc simulation/judgement.cc
  simulation/main.cc simulation/rig.cc simulation/what_if.cc simulation/calm.cc
  simulation/answers.cc simulation/listener.cc simulation/recalls.cc simulation/yielding.cc
  simulation/fairness.cc simulation/host.cc simulation/restart.cc simulation/turns.cc)
set_target_properties(simulation PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
add_executable(core_simulation)
target_link_libraries(core_simulation PRIVATE simulation gpuadmit_core gpuadmit_values)
add_executable(core_simulation_sanitized)
target_link_libraries(core_simulation_sanitized PRIVATE simulation sanitized_core)
set_target_properties(core_simulation core_simulation_sanitized PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME simulation COMMAND core_simulation --steps 2000000)
add_test(NAME simulation_sanitized COMMAND core_simulation_sanitized --seed 1000000 --steps 20000)
