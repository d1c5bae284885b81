add_subdirectory(sim)

gpuadmit_protos(gpuadmit_private_messages ROOT ${PROJECT_SOURCE_DIR}
                FILES daemon/probe/probe.proto daemon/store/state.proto daemon/usage/usage.proto)
target_link_libraries(gpuadmit_private_messages PUBLIC gpuadmit_messages)

gpuadmit_protos(health_messages ROOT ${PROJECT_SOURCE_DIR} FILES daemon/rpc/health.proto)
gpuadmit_protos(health_service ROOT ${PROJECT_SOURCE_DIR} FILES daemon/rpc/health.proto GRPC)
target_link_libraries(health_service PUBLIC health_messages)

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

# All of the daemon but main(), so that the unit tests can link it.
file(GLOB sources CONFIGURE_DEPENDS */*.cc)
list(FILTER sources EXCLUDE REGEX /daemon/sim/)
add_library(gpuadmit_daemon STATIC ${sources} ${GPUADMIT_GENERATED}/shipped_classes.cc)
target_link_libraries(gpuadmit_daemon PUBLIC
  gpuadmit_core gpuadmit_description gpuadmit_private_messages gpuadmit_proto gpuadmit_services
  health_service nvidia_headers Boost::headers CLI11::CLI11 spdlog::spdlog SQLite::SQLite3 ZLIB::ZLIB
  ${GRPC_REFLECTION} PkgConfig::GRPC PkgConfig::PROTOBUF PkgConfig::PROMETHEUS
  PkgConfig::SYSTEMD Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(gpuadmit_daemon PRIVATE -fno-semantic-interposition)  # as for the core

add_executable(gpuadmitd main.cc)
target_link_libraries(gpuadmitd PRIVATE gpuadmit_daemon)
