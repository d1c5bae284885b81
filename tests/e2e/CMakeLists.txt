# An NVML with only the four functions that the probe cannot do without.
add_library(least_nvml MODULE)
target_link_libraries(least_nvml PRIVATE nvml_stand_in_code)
target_link_options(least_nvml PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/least_nvml.map)
set_target_properties(least_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/least_nvml)

add_library(slow_host MODULE slow_host.cc)
target_link_libraries(slow_host PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(slow_host PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
