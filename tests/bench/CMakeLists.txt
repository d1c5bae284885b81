pkg_check_modules(HIREDIS REQUIRED IMPORTED_TARGET hiredis)
gpuadmit_protos(etcd_messages ROOT ${PROJECT_SOURCE_DIR} FILES tests/bench/etcd.proto)
gpuadmit_protos(etcd_service ROOT ${PROJECT_SOURCE_DIR} FILES tests/bench/etcd.proto GRPC)
target_link_libraries(etcd_service PUBLIC etcd_messages)

add_executable(gpuadmit-bench calls.cc decisions.cc driver_calls.cc floors.cc main.cc queue.cc
               requests.cc sharing.cc trace.cc usage.cc)
set_target_properties(gpuadmit-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(gpuadmit-bench PRIVATE
  etcd_service gpuadmit::client gpuadmit_services gpuadmit_serve_policy gpuadmit_daemon
  gpuadmit_core gpuadmit_values nlohmann_json::nlohmann_json
  PkgConfig::GRPC PkgConfig::PROTOBUF PkgConfig::HIREDIS SQLite::SQLite3 Threads::Threads)
