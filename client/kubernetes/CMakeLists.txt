# gpuadmit-kubelet-plugin. The tests link what has no I/O.
set(kubelet_protos client/kubernetes/dra.proto client/kubernetes/registration.proto)
gpuadmit_protos(gpuadmit_kubernetes_messages ROOT ${PROJECT_SOURCE_DIR}
                FILES client/kubernetes/objects.proto ${kubelet_protos})
gpuadmit_protos(gpuadmit_kubelet_services ROOT ${PROJECT_SOURCE_DIR} FILES ${kubelet_protos} GRPC)
target_link_libraries(gpuadmit_kubelet_services PUBLIC gpuadmit_kubernetes_messages)
if(GPUADMIT_SANITIZE_THREADS)
  # That macro gives protobuf's maps another layout than its library has.
  target_compile_options(gpuadmit_kubernetes_messages PUBLIC -U__SANITIZE_THREAD__ -D_GLIBCXX_TSAN=1)
endif()

add_library(gpuadmit_kubernetes STATIC allocation.cc objects.cc offers.cc)
target_link_libraries(gpuadmit_kubernetes PUBLIC gpuadmit_kubernetes_messages gpuadmit_messages
                      gpuadmit_values PkgConfig::PROTOBUF)

add_executable(gpuadmit-kubelet-plugin
  api_server.cc claim_files.cc claim_grants.cc claims.cc kubelet_server.cc limit_files.cc main.cc
  options.cc publisher.cc reconciler.cc slices.cc
  ../cli/engines/argv.cc ../cli/engines/size_setting.cc ../cli/run/preload.cc
  ../cli/run/variables.cc ../cli/signals.cc)
add_dependencies(gpuadmit-kubelet-plugin gpuadmit_limit)
target_link_libraries(gpuadmit-kubelet-plugin PRIVATE gpuadmit_kubelet_services gpuadmit_kubernetes
  gpuadmit_connection Boost::headers CLI11::CLI11 CURL::libcurl PkgConfig::GRPC Threads::Threads)
