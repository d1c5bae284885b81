# These name no gRPC or protobuf library: each program links the shared or the static ones.
set(services gpuadmit/v1/admission.proto gpuadmit/v1/devices.proto)
gpuadmit_protos(gpuadmit_messages ROOT ${CMAKE_CURRENT_SOURCE_DIR}
                FILES gpuadmit/v1/record.proto gpuadmit/v1/types.proto ${services})
gpuadmit_protos(gpuadmit_services ROOT ${CMAKE_CURRENT_SOURCE_DIR} FILES ${services} GRPC)
target_link_libraries(gpuadmit_services PUBLIC gpuadmit_messages)

add_library(gpuadmit_proto STATIC convert.cc json.cc)
target_link_libraries(gpuadmit_proto PUBLIC gpuadmit_messages gpuadmit_os
                      PRIVATE nlohmann_json::nlohmann_json)
