# What clients share with the daemon. It needs only the standard library.
add_library(gpuadmit_values OBJECT device_status.cc selector.cc text.cc units.cc)

add_library(gpuadmit_core STATIC
  account.cc account_processes.cc capacity.cc classes.cc device.cc driver_terms.cc grant.cc
  health.cc ledger.cc ledger_deadlines.cc ledger_devices.cc ledger_queue.cc ledger_refusals.cc
  placement.cc request_log.cc toml_reader.cc)
target_link_libraries(gpuadmit_core PRIVATE gpuadmit_values tomlplusplus::tomlplusplus)
