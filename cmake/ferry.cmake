# Runs cases of tests/gpu again with GPU data going through the proxy, as it does across hosts.
if(NOT RONDO_TESTS)
  return()
endif()

file(GLOB mock_sources CONFIGURE_DEPENDS tests/gpu/mock/*.c)
add_library(mock_cuda SHARED ${mock_sources})
target_include_directories(mock_cuda PRIVATE include src)
target_link_libraries(mock_cuda PRIVATE Threads::Threads)
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mock)
