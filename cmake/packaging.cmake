# What is installed. Every path is relative, so the tree can be moved. A wheel leaves out the
# component `development`. The folders' names are fixed: the command finds the drop-in by them.
include(CMakePackageConfigHelpers)

# A wheel cannot hold links, so there each library's file has its SONAME.
if(SKBUILD)
  set_property(TARGET rondo PROPERTY VERSION)
endif()
set_target_properties(nccl PROPERTIES INSTALL_RPATH $ORIGIN/.. BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS rondo_command DESTINATION bin)
install(TARGETS rondo EXPORT rondo INCLUDES DESTINATION include
        LIBRARY DESTINATION lib NAMELINK_COMPONENT development)
# The drop-in and its header stay off the default paths, where they would shadow NVIDIA's.
install(TARGETS nccl EXPORT rondo INCLUDES DESTINATION include/rondo
        LIBRARY DESTINATION lib/rondo NAMELINK_COMPONENT development)

install(FILES include/rondo.h DESTINATION include COMPONENT development)
install(FILES include/nccl/nccl.h DESTINATION include/rondo COMPONENT development)

set(generated ${PROJECT_BINARY_DIR}/packaging)
configure_file(cmake/templates/rondo.pc.in ${generated}/rondo.pc @ONLY)
configure_file(docs/rondo.1.in ${generated}/rondo.1 @ONLY)
write_basic_package_version_file(${generated}/rondo-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/rondo.pc DESTINATION lib/pkgconfig COMPONENT development)
install(FILES ${generated}/rondo.1 DESTINATION share/man/man1 COMPONENT development)
install(FILES ${generated}/rondo-config-version.cmake DESTINATION lib/cmake/rondo
        COMPONENT development)
install(EXPORT rondo NAMESPACE rondo:: FILE rondo-config.cmake DESTINATION lib/cmake/rondo
        COMPONENT development)
