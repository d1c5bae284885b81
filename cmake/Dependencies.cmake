# The libraries, NVIDIA's headers, and the rule that compiles a proto.
find_package(Threads REQUIRED)
find_package(Boost 1.74 REQUIRED CONFIG)
find_package(tomlplusplus REQUIRED)
find_package(fmt REQUIRED)
find_path(UTF8CPP_INCLUDE_DIR utf8cpp/utf8.h REQUIRED)
find_package(spdlog REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/reader.h REQUIRED)
find_package(SQLite3 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(CURL 7.68 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PROTOBUF REQUIRED IMPORTED_TARGET protobuf)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++>=1.51)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-cpp)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-pull prometheus-cpp-core)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

# Only the headers: the driver's libraries are opened at run time.
add_library(nvidia_headers INTERFACE)
foreach(header nvml cuda)
  find_path(${header}_INCLUDE_DIR ${header}.h
            HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME /usr/local/cuda
            PATHS ${PROJECT_SOURCE_DIR}/.deps/headers/nvidia/cu13
            PATH_SUFFIXES include)
  if(NOT ${header}_INCLUDE_DIR)
    message(FATAL_ERROR "There is no ${header}.h. Run scripts/build, which fetches it, "
                        "or set CUDAToolkit_ROOT.")
  endif()
  target_include_directories(nvidia_headers SYSTEM INTERFACE ${${header}_INCLUDE_DIR})
endforeach()

# gpuadmit_protos(TARGET ROOT folder FILES a.proto... [GRPC | LITE])
# GRPC makes the services in place of the messages. LITE makes messages without descriptors, in the
# subfolder lite/.
function(gpuadmit_protos target)
  cmake_parse_arguments(ARG "GRPC;LITE" ROOT FILES ${ARGN})
  set(folder ${GPUADMIT_GENERATED})
  set(suffix pb)
  if(ARG_GRPC)
    set(suffix grpc.pb)
    set(generator --grpc_out=${folder} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
  elseif(ARG_LITE)
    set(folder ${GPUADMIT_GENERATED}/lite)
    file(MAKE_DIRECTORY ${folder})
    set(generator --cpp_out=lite:${folder})
  else()
    set(generator --cpp_out=${folder})
  endif()
  file(GLOB public_protos ${PROJECT_SOURCE_DIR}/proto/gpuadmit/v1/*.proto)
  set(sources)
  foreach(proto ${ARG_FILES})
    string(REGEX REPLACE "proto$" ${suffix} stem ${folder}/${proto})
    add_custom_command(OUTPUT ${stem}.cc ${stem}.h DEPENDS ${ARG_ROOT}/${proto} ${public_protos}
      COMMAND ${PROTOC} --experimental_allow_proto3_optional -I${PROJECT_SOURCE_DIR}/proto
              -I${ARG_ROOT} ${generator} ${proto}
      COMMENT "Compiling ${proto}" VERBATIM)
    list(APPEND sources ${stem}.cc ${stem}.h)
  endforeach()
  add_library(${target} STATIC ${sources})
  target_compile_options(${target} PRIVATE -w)
  target_include_directories(${target} SYSTEM PUBLIC ${GRPC_INCLUDE_DIRS} ${PROTOBUF_INCLUDE_DIRS})
endfunction()
