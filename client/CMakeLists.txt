add_library(gpuadmit_connection STATIC connection.cc connection_grants.cc reachable.cc requests.cc)
target_link_libraries(gpuadmit_connection PUBLIC gpuadmit_proto gpuadmit_services)

# libgpuadmit.so. It exports nothing of gRPC's or protobuf's.
add_library(gpuadmit_client SHARED client.cc grant.cc)
add_library(gpuadmit::client ALIAS gpuadmit_client)
set_target_properties(gpuadmit_client PROPERTIES OUTPUT_NAME gpuadmit EXPORT_NAME client SOVERSION 0)
target_compile_features(gpuadmit_client PUBLIC cxx_std_20)
target_include_directories(gpuadmit_client INTERFACE $<INSTALL_INTERFACE:include>)
target_link_libraries(gpuadmit_client PRIVATE
  gpuadmit_connection gpuadmit_values PkgConfig::GRPC PkgConfig::PROTOBUF Threads::Threads)
target_link_options(gpuadmit_client PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# Its messages need no reflection, and stay out of protobuf's registry, where they would abort a
# program that has its own build of the same protos.
set(registrar _ZN6google8protobuf8internal20AddDescriptorsRunnerC1EPKNS1_15DescriptorTableE)
target_link_options(gpuadmit_client PRIVATE
  LINKER:--wrap=${registrar} LINKER:--defsym=__wrap_${registrar}=gpuadmit_register_nothing)

gpuadmit_protos(gpuadmit_cli_messages ROOT ${PROJECT_SOURCE_DIR} FILES client/cli/output.proto)
target_link_libraries(gpuadmit_cli_messages PUBLIC gpuadmit_messages)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cc)
add_executable(gpuadmit ${cli_sources})
target_link_libraries(gpuadmit PRIVATE gpuadmit_cli_messages gpuadmit_connection Boost::headers CLI11::CLI11)

# The one file must run in any image, so it is static. The sanitizers cannot be.
if(GPUADMIT_SANITIZE)
  target_link_libraries(gpuadmit PRIVATE PkgConfig::GRPC PkgConfig::PROTOBUF Threads::Threads)
else()
  # It needs no TLS. The .pc file for that leaves out most libraries, so the list is the usual one.
  set(archives ${GRPC_STATIC_LIBRARIES} ${PROTOBUF_STATIC_LIBRARIES} upb re2 address_sorting z)
  list(REMOVE_ITEM archives grpc++ grpc ssl crypto cares)
  list(REMOVE_DUPLICATES archives)
  list(TRANSFORM archives PREPEND -l)
  find_library(CARES_ARCHIVE NAMES libcares.a libcares_static.a REQUIRED)
  list(APPEND archives ${CARES_ARCHIVE})
  list(JOIN archives " " archives)
  target_link_options(gpuadmit PRIVATE -static)
  set_property(TARGET gpuadmit APPEND PROPERTY LINK_DIRECTORIES ${GRPC_STATIC_LIBRARY_DIRS})
  target_link_libraries(gpuadmit PRIVATE
    "-Wl,--start-group -lgrpc++_unsecure -lgrpc_unsecure ${archives} -Wl,--end-group")
endif()
