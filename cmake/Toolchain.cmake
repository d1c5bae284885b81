# Compiler settings, and a build folder with the layout of an installation.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(GPUADMIT_GENERATED ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${GPUADMIT_GENERATED})

find_program(CCACHE ccache)
if(CCACHE)
  # With relative paths, checkouts in different places share the cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${GPUADMIT_GENERATED})
add_compile_options(-Wall -Wextra -Wconversion -Wshadow -Wno-missing-field-initializers
                    -fstack-protector-strong -ffunction-sections -fdata-sections
                    -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_link_options(LINKER:--as-needed LINKER:--gc-sections LINKER:-z,relro)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees overlapping copies in std::string's own operator+ (its bug 105329).
  add_compile_options(-Wno-restrict)
endif()
if(GPUADMIT_WERROR)
  add_compile_options(-Werror)
endif()

set(GPUADMIT_SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
if(GPUADMIT_SANITIZE)
  add_compile_options(${GPUADMIT_SANITIZERS} -O1 -g1)
  add_link_options(${GPUADMIT_SANITIZERS})
elseif(GPUADMIT_SANITIZE_THREADS)
  # GCC warns that TSan does not model the fences in Asio's headers.
  add_compile_options(-fsanitize=thread -g1 $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=thread)
endif()

file(CONFIGURE OUTPUT ${GPUADMIT_GENERATED}/version.h CONTENT [[
#pragma once
namespace gpuadmit {
// Not a constant expression, so that each program has the text once, where a test can change it.
inline const char* kVersion = "@PROJECT_VERSION@";
}
]] @ONLY)
