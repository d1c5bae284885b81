add_subdirectory(limit)
add_subdirectory(measure)
add_subdirectory(kubernetes)

add_library(gpuadmit_connection STATIC connection.cc connection_grants.cc reachable.cc requests.cc)
target_link_libraries(gpuadmit_connection PUBLIC gpuadmit_proto gpuadmit_services)

# libgpuadmit.so. It exports nothing of gRPC's or protobuf's. Its messages are lite ones, because
# full ones enter protobuf's registry, and would abort a program with its own build of these protos.
set(api ${PROJECT_SOURCE_DIR}/proto)
file(GLOB api_files RELATIVE ${api} CONFIGURE_DEPENDS ${api}/gpuadmit/v1/*.proto)
gpuadmit_protos(gpuadmit_lite_messages ROOT ${api} FILES ${api_files} LITE)
get_target_property(connection_sources gpuadmit_connection SOURCES)
get_target_property(service_sources gpuadmit_services SOURCES)
add_library(gpuadmit_client SHARED
  client.cc first_release.cc grant.cc ${connection_sources} ${service_sources} ${api}/convert.cc)
add_dependencies(gpuadmit_client gpuadmit_services)
add_library(gpuadmit::client ALIAS gpuadmit_client)
set_source_files_properties(${service_sources} PROPERTIES COMPILE_OPTIONS -w)
set_target_properties(gpuadmit_client PROPERTIES OUTPUT_NAME gpuadmit EXPORT_NAME client SOVERSION 0)
target_compile_features(gpuadmit_client PUBLIC cxx_std_20)
target_include_directories(gpuadmit_client INTERFACE $<INSTALL_INTERFACE:include>)
foreach(target gpuadmit_lite_messages gpuadmit_client)
  target_include_directories(${target} SYSTEM BEFORE PRIVATE ${GPUADMIT_GENERATED}/lite)
endforeach()
target_link_libraries(gpuadmit_client PRIVATE gpuadmit_lite_messages gpuadmit_os gpuadmit_values
  PkgConfig::GRPC PkgConfig::PROTOBUF Threads::Threads)
target_link_options(gpuadmit_client PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

gpuadmit_protos(gpuadmit_cli_messages ROOT ${PROJECT_SOURCE_DIR} FILES client/cli/output.proto)
target_link_libraries(gpuadmit_cli_messages PUBLIC gpuadmit_messages)
if(GPUADMIT_SANITIZE_THREADS)
  # That macro gives protobuf's maps another layout than its library has.
  target_compile_options(gpuadmit_cli_messages PUBLIC -U__SANITIZE_THREAD__ -D_GLIBCXX_TSAN=1)
endif()

# The table of engines is built in.
set(engines ${PROJECT_SOURCE_DIR}/config/engines.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${engines})
file(READ ${engines} text)
file(CONFIGURE OUTPUT ${GPUADMIT_GENERATED}/shipped_engines.cc CONTENT [[
#include "client/cli/engines/table.h"
std::string_view gpuadmit::cli::shipped_engines() { return R"toml(@text@)toml"; }
]] @ONLY)

# The benchmark and the tests drive the policy of `serve` too.
gpuadmit_protos(gpuadmit_serve_messages ROOT ${PROJECT_SOURCE_DIR} FILES client/serve/settings/orders.proto)
file(GLOB policy_sources CONFIGURE_DEPENDS serve/policy/*.cc)
add_library(gpuadmit_serve_policy STATIC ${policy_sources})
target_link_libraries(gpuadmit_serve_policy PUBLIC gpuadmit_serve_messages gpuadmit_values)

# toml++ has no static library, so the reader is compiled again, with that as headers.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cc serve/*.cc)
list(REMOVE_ITEM cli_sources ${policy_sources})
add_executable(gpuadmit ${cli_sources} ${GPUADMIT_GENERATED}/shipped_engines.cc
               ${PROJECT_SOURCE_DIR}/core/base/toml_reader.cc)
add_dependencies(gpuadmit gpuadmit_limit gpuadmit-measure)
target_include_directories(gpuadmit SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(gpuadmit PRIVATE gpuadmit_cli_messages gpuadmit_connection gpuadmit_serve_policy
                      Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json)

# The one file must run in any image, so it is static. The sanitizers cannot be.
if(GPUADMIT_SANITIZE OR GPUADMIT_SANITIZE_THREADS OR NOT GPUADMIT_STATIC_CLI)
  target_link_libraries(gpuadmit PRIVATE
    PkgConfig::GRPC PkgConfig::PROTOBUF PkgConfig::YAML Threads::Threads)
else()
  # It needs no TLS. The .pc file for that leaves out most libraries, so the list is the usual one.
  set(archives ${GRPC_STATIC_LIBRARIES} ${PROTOBUF_STATIC_LIBRARIES} upb re2 address_sorting z
               ${YAML_STATIC_LIBRARIES})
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
