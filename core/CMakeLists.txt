# What clients share with the daemon. It links no library: the static client could not link fmt's.
add_library(gpuadmit_values OBJECT
  base/cgroups.cc base/text.cc base/units.cc
  device/capability.cc device/device_status.cc device/selector.cc)
target_compile_definitions(gpuadmit_values PRIVATE FMT_HEADER_ONLY)
target_link_libraries(gpuadmit_values PRIVATE Boost::headers)

add_library(gpuadmit_core STATIC
  base/toml_reader.cc
  device/capacity.cc device/classes.cc device/driver_terms.cc device/health.cc
  account/account.cc account/account_forecast.cc account/account_samples.cc
  account/free_memory.cc account/process_table.cc account/projection.cc account/terms_check.cc
  grants/device.cc grants/fair_share.cc grants/grant.cc grants/grant_deadlines.cc
  grants/grant_table.cc grants/grant_use.cc grants/quota.cc grants/request_log.cc
  grants/start_gate.cc grants/yield_index.cc
  schedule/blockers.cc schedule/device_notes.cc schedule/explanation.cc schedule/forecast.cc
  schedule/intake.cc schedule/offers.cc schedule/placement.cc schedule/planner.cc schedule/plans.cc
  schedule/queue.cc schedule/queue_rule.cc schedule/scheduler.cc schedule/resolve.cc
  schedule/snapshot.cc schedule/turns.cc
  ledger.cc)
target_link_libraries(gpuadmit_core PRIVATE gpuadmit_values tomlplusplus::tomlplusplus)
# Without this, position-independent code may not inline a function into its neighbours.
target_compile_options(gpuadmit_core PRIVATE -fno-semantic-interposition)
