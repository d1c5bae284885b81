# What `cmake --install` puts in place, and the .deb that `cpack` makes of it.
# The programs find the simulator from their own place, so bin/, lib/ and share/ are fixed.
include(CMakePackageConfigHelpers)
set(packaging ${PROJECT_SOURCE_DIR}/packaging)
set(docs share/doc/gpuadmit)

install(TARGETS gpuadmit gpuadmitd gpuadmit-sim gpuadmit-kubelet-plugin DESTINATION bin)
install(TARGETS gpuadmit_limit gpuadmit-measure DESTINATION lib/gpuadmit)
install(TARGETS nvml_stand_in cuda_stand_in smi_stand_in DESTINATION lib/gpuadmit/sim)
install(DIRECTORY config/ DESTINATION share/gpuadmit)
install(DIRECTORY proto/gpuadmit DESTINATION include FILES_MATCHING PATTERN *.proto)
install(DIRECTORY docs/ DESTINATION ${docs}/docs)
install(FILES README.md CONTRIBUTING.md DESTINATION ${docs})
install(FILES LICENSE DESTINATION ${docs} RENAME copyright)

install(DIRECTORY systemd/ DESTINATION lib/systemd/system PATTERN *.sysusers EXCLUDE
        PATTERN user EXCLUDE)
install(DIRECTORY systemd/user DESTINATION lib/systemd)
install(FILES systemd/gpuadmit.sysusers DESTINATION lib/sysusers.d RENAME gpuadmit.conf)

# The config goes where the daemon looks, except under a private prefix. One that is there stays.
install(CODE "set(default_config [[${PROJECT_SOURCE_DIR}/config/config.toml]])")
install(CODE [[
  set(folder "${CMAKE_INSTALL_PREFIX}/etc/gpuadmit")
  if(CMAKE_INSTALL_PREFIX MATCHES "^/usr(/local)?/?$")
    set(folder /etc/gpuadmit)
  endif()
  get_filename_component(folder "${folder}" ABSOLUTE)
  if(NOT EXISTS "$ENV{DESTDIR}${folder}/config.toml")
    file(INSTALL "${default_config}" DESTINATION "${folder}" NO_SOURCE_PERMISSIONS)
  endif()
]])

install(TARGETS gpuadmit_client EXPORT gpuadmit DESTINATION lib)
install(FILES client/client.h client/reservation.h DESTINATION include/gpuadmit)
foreach(header base/result.h base/units.h device/capability.h device/device_status.h
        grants/ending.h schedule/refusal.h)
  cmake_path(GET header PARENT_PATH folder)
  cmake_path(GET header FILENAME name)
  install(FILES core/${header} DESTINATION include/gpuadmit/core/${folder})
  # Programs may include these by the paths of the first release, such as core/units.h.
  file(CONFIGURE OUTPUT flat/${name} CONTENT "#include \"../client.h\"\n")
  install(FILES ${PROJECT_BINARY_DIR}/flat/${name} DESTINATION include/gpuadmit/core)
endforeach()
install(EXPORT gpuadmit FILE gpuadmit-targets.cmake NAMESPACE gpuadmit::
        DESTINATION lib/cmake/gpuadmit)
write_basic_package_version_file(gpuadmit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${packaging}/gpuadmit-config.cmake ${PROJECT_BINARY_DIR}/gpuadmit-config-version.cmake
        DESTINATION lib/cmake/gpuadmit)

# The pages come from the programs' own help, so that no option is described twice.
find_program(HELP2MAN help2man REQUIRED)
set(gpuadmit_help --help-all)
set(gpuadmitd_help --help)
set(gpuadmit-kubelet-plugin_help --help)
foreach(page gpuadmit.1 gpuadmitd.8 gpuadmit-kubelet-plugin.8)
  cmake_path(GET page STEM program)
  string(REGEX MATCH ".$" section ${page})
  add_custom_command(OUTPUT ${page}.gz
    COMMAND ${HELP2MAN} --no-info --section=${section} --help-option=${${program}_help}
            --include=${packaging}/man/${program}.h2m --output=${page} $<TARGET_FILE:${program}>
    COMMAND gzip -9nf ${page}
    DEPENDS ${program} ${packaging}/man/${program}.h2m
    COMMENT "Writing ${page}" VERBATIM)
  add_custom_target(${program}_man_page ALL DEPENDS ${page}.gz)
  install(FILES ${PROJECT_BINARY_DIR}/${page}.gz DESTINATION share/man/man${section})
  install(FILES ${packaging}/completion.bash RENAME ${program}
          DESTINATION share/bash-completion/completions)
endforeach()

set(CPACK_GENERATOR DEB)
set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_PACKAGE_CONTACT "The gpuadmit project")
set(CPACK_PACKAGE_DESCRIPTION [[
Workers ask the daemon for GPU memory before they allocate, and it grants only
what will really be there. With the command-line client, the C++ library and
a simulator. Real GPUs need NVIDIA's driver, installed in any way.]])
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "systemd | systemd-standalone-sysusers, init-system-helpers")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA CONFIGURE_DEPENDS ${packaging}/debian/*)
include(CPack)
