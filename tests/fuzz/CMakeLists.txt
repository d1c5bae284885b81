option(GPUADMIT_FUZZ "Build the parsers' libFuzzer program, as scripts/fuzz does" OFF)

# The parsers outside core/, once more under the sanitizers.
set(parsers
    client/cli/engines/argv.cc client/cli/engines/invocation.cc client/cli/engines/recognise.cc
    client/cli/engines/shell.cc client/cli/engines/shell_state.cc client/cli/engines/signs.cc
    client/cli/engines/size_setting.cc client/cli/engines/table.cc client/cli/run/readiness.cc
    client/cli/values.cc client/serve/http/body.cc client/serve/http/reply_relay.cc
    client/serve/http/request_reader.cc client/serve/http/route.cc
    client/serve/settings/engine_command.cc client/serve/settings/settings.cc
    daemon/settings/access.cc daemon/settings/device_settings.cc daemon/settings/settings.cc
    daemon/sim/description.cc daemon/store/generations.cc os/procfs.cc)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(fuzz_targets STATIC serve_targets.cc targets.cc ${parsers}
            ${GPUADMIT_GENERATED}/shipped_engines.cc)
# RapidJSON 1.1 adds to a null pointer to see whether its empty stack has room.
set_source_files_properties(${PROJECT_SOURCE_DIR}/client/serve/http/body.cc PROPERTIES
                            COMPILE_OPTIONS -fno-sanitize=pointer-overflow)
target_include_directories(fuzz_targets SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(fuzz_targets PUBLIC sanitized_core
                      PRIVATE gpuadmit_machine gpuadmit_serve_messages Boost::headers
                              nlohmann_json::nlohmann_json PkgConfig::PROTOBUF PkgConfig::YAML
                              Threads::Threads)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_executable(seeded_fuzz seeded.cc)
target_link_libraries(seeded_fuzz PRIVATE fuzz_targets)
add_test(NAME parsers COMMAND seeded_fuzz WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

add_library(libfuzzer_entry OBJECT libfuzzer.cc)
if(GPUADMIT_FUZZ)
  add_executable(libfuzzer)
  target_link_libraries(libfuzzer PRIVATE libfuzzer_entry fuzz_targets)
  target_link_options(libfuzzer PRIVATE -fsanitize=fuzzer)
endif()
