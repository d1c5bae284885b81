add_subdirectory(sim)

gpuadmit_protos(gpuadmit_private_messages ROOT ${PROJECT_SOURCE_DIR}
                FILES daemon/probe/probe.proto daemon/store/state.proto)
target_link_libraries(gpuadmit_private_messages PUBLIC gpuadmit_messages)

# Nothing refers to it, so its objects are linked by name.
gpuadmit_protos(health_messages ROOT ${PROJECT_SOURCE_DIR} FILES daemon/rpc/health.proto)

# The shipped classes are built in.
file(GLOB class_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/config/classes/*/HARDWARE.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${class_files})
foreach(file ${class_files})
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(GET folder FILENAME class)
  file(READ ${file} text)
  string(APPEND classes "{\"${class}\", \"(built in)\", R\"toml(${text})toml\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${GPUADMIT_GENERATED}/shipped_classes.cc CONTENT [[
#include "daemon/settings/class_files.h"
std::vector<gpuadmit::core::ClassFile> gpuadmit::daemon::shipped_classes() { return {@classes@}; }
]] @ONLY)

add_executable(gpuadmitd main.cc
  base/log.cc base/loop.cc
  engine/admission.cc engine/engine.cc engine/fleet.cc engine/fleet_discovery.cc engine/journal.cc
  engine/maintenance.cc engine/messages.cc engine/outbox.cc engine/relay.cc engine/reports.cc
  engine/requests.cc
  metrics/metrics.cc
  probe/child.cc probe/children.cc probe/cuda_driver.cc probe/inventory.cc probe/nvml_driver.cc
  probe/roster.cc probe/supervisor.cc
  process/caller.cc process/process_watch.cc process/users.cc
  rpc/archive.cc rpc/connections.cc rpc/libraries.cc rpc/server.cc
  service/errands.cc service/options.cc service/service.cc service/socket.cc service/systemd.cc
  settings/class_files.cc settings/device_settings.cc settings/settings.cc
  store/database.cc store/generations.cc store/history.cc store/rows.cc store/store.cc
  ${GPUADMIT_GENERATED}/shipped_classes.cc $<TARGET_OBJECTS:health_messages>)
target_link_libraries(gpuadmitd PRIVATE
  gpuadmit_core gpuadmit_description gpuadmit_private_messages gpuadmit_proto gpuadmit_services
  nvidia_headers Boost::headers CLI11::CLI11 spdlog::spdlog SQLite::SQLite3 ZLIB::ZLIB
  ${GRPC_REFLECTION} PkgConfig::GRPC PkgConfig::PROTOBUF PkgConfig::PROMETHEUS
  PkgConfig::SYSTEMD Threads::Threads ${CMAKE_DL_LIBS})
