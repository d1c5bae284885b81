# libgpuadmit-limit.so, which `gpuadmit run --enforce` preloads into any program of any image.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(gpuadmit_limit MODULE ${sources})
set_target_properties(gpuadmit_limit PROPERTIES OUTPUT_NAME gpuadmit-limit
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/gpuadmit)

# Only what has C linkage is exported, and dlsym under the versions that glibc gives it.
set(first_glibc GLIBC_2.17)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(first_glibc GLIBC_2.2.5)
endif()
file(CONFIGURE OUTPUT exports.map @ONLY
     CONTENT "@first_glibc@ { local: _Z*; dlsym_hook; };\nGLIBC_2.34 {};\n")
target_compile_definitions(gpuadmit_limit PRIVATE GPUADMIT_FIRST_GLIBC="${first_glibc}")

# Every kind of build needs -O2, for the tail call in the dlsym hook.
target_compile_options(gpuadmit_limit PRIVATE -O2 -fno-sanitize=all -fno-exceptions -fno-rtti
                       -fno-threadsafe-statics -fno-semantic-interposition
                       -U_FORTIFY_SOURCE -U_GLIBCXX_ASSERTIONS)
# Linked without libc, its symbols ask for no version, and so bind in any. libdl.so.2 had dlsym
# before glibc 2.34, and brings in libc.
target_link_options(gpuadmit_limit PRIVATE -nostdlib -fno-sanitize=all LINKER:-Bsymbolic
                    LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
target_link_libraries(gpuadmit_limit PRIVATE nvidia_headers -Wl,--no-as-needed -l:libdl.so.2 gcc)
