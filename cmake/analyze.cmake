# The trace analyser. Only the command links it, so the library never depends on zlib.
file(GLOB_RECURSE analyze_sources CONFIGURE_DEPENDS tools/rondo/analyze/*.c)
list(FILTER analyze_sources EXCLUDE REGEX "/command.c$")
add_library(rondo_analyze STATIC ${analyze_sources})
target_include_directories(rondo_analyze PUBLIC tools)
target_link_libraries(rondo_analyze PUBLIC rondo_internal m)

find_package(ZLIB 1.2.9)
if(ZLIB_FOUND)
  target_compile_definitions(rondo_analyze PRIVATE RONDO_HAS_ZLIB)
  target_link_libraries(rondo_analyze PRIVATE ZLIB::ZLIB)
endif()

set(page_folder ${PROJECT_SOURCE_DIR}/tools/rondo/analyze/page)
file(GLOB page_files CONFIGURE_DEPENDS ${page_folder}/*)
set_source_files_properties(tools/rondo/analyze/report/html.c PROPERTIES
  OBJECT_DEPENDS "${page_files}"
  COMPILE_DEFINITIONS "PAGE_FOLDER=\"${page_folder}\"")
