add_library(gpuadmit_machine STATIC machine.cc mig_layout.cc)
target_link_libraries(gpuadmit_machine PUBLIC gpuadmit_os)

add_library(gpuadmit_description STATIC description.cc)
target_link_libraries(gpuadmit_description PUBLIC gpuadmit_machine gpuadmit_core)

add_library(nvml_stand_in_code OBJECT nvml_activity.cc nvml_devices.cc nvml_health.cc nvml_memory.cc)
target_link_libraries(nvml_stand_in_code PUBLIC gpuadmit_machine nvidia_headers)
add_library(nvml_stand_in MODULE)
target_link_libraries(nvml_stand_in PRIVATE nvml_stand_in_code)
add_library(cuda_stand_in MODULE
  cuda_contexts.cc cuda_devices.cc cuda_lookup.cc cuda_memory.cc cuda_pools.cc)
target_link_libraries(cuda_stand_in PRIVATE gpuadmit_machine nvidia_headers)
add_executable(smi_stand_in smi_stand_in.cc)
target_link_libraries(smi_stand_in PRIVATE gpuadmit_machine)

set(stand_ins ${PROJECT_BINARY_DIR}/lib/gpuadmit/sim)
set_target_properties(nvml_stand_in cuda_stand_in PROPERTIES
                      SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${stand_ins})
set_target_properties(nvml_stand_in PROPERTIES OUTPUT_NAME nvidia-ml)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda)
# As NVIDIA's own, they are known by these names, and call their own functions directly.
target_link_options(nvml_stand_in PRIVATE LINKER:-soname,libnvidia-ml.so.1,-Bsymbolic-functions)
target_link_options(cuda_stand_in PRIVATE LINKER:-soname,libcuda.so.1,-Bsymbolic-functions)
set_target_properties(smi_stand_in PROPERTIES
                      OUTPUT_NAME nvidia-smi RUNTIME_OUTPUT_DIRECTORY ${stand_ins})

add_executable(gpuadmit-sim control.cc)
target_link_libraries(gpuadmit-sim PRIVATE gpuadmit_machine)

file(GLOB machines CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/config/machines/*.toml)
foreach(machine ${machines})
  cmake_path(GET machine FILENAME name)
  configure_file(${machine} ${PROJECT_BINARY_DIR}/share/gpuadmit/machines/${name} COPYONLY)
endforeach()
