# The `rondo` command.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(rondo_command ${cli_sources} src/base/version.c)
set_target_properties(rondo_command PROPERTIES OUTPUT_NAME rondo)
target_link_libraries(rondo_command PRIVATE rondo_analyze rondo_internal m)
# It loads or preloads the drop-in by path, and never links it.
add_dependencies(rondo_command nccl)
