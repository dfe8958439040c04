# The `rondo` command.
file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS tools/rondo/*.c)
list(REMOVE_ITEM cli_sources ${analyze_sources})
add_executable(rondo_command ${cli_sources})
set_target_properties(rondo_command PROPERTIES OUTPUT_NAME rondo)
target_link_libraries(rondo_command PRIVATE rondo_analyze rondo_internal m)
# It loads or preloads the drop-in by path, and never links it.
add_dependencies(rondo_command nccl)
