# Network plugins: Rondo's own over UCX, and the stand-ins that tests load.
option(RONDO_UCX "Build the UCX plugin if UCX is found" ON)
if(RONDO_UCX)
  find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
  find_library(UCX_UCP_LIBRARY ucp)
  find_library(UCX_UCS_LIBRARY ucs)
endif()
if(RONDO_UCX AND UCX_INCLUDE_DIR AND UCX_UCP_LIBRARY AND UCX_UCS_LIBRARY)
  file(GLOB ucx_sources CONFIGURE_DEPENDS plugins/ucx/*.c)
  add_library(nccl-net-ucx MODULE ${ucx_sources})
  target_include_directories(nccl-net-ucx PRIVATE src ${UCX_INCLUDE_DIR})
  target_link_libraries(nccl-net-ucx PRIVATE ${UCX_UCP_LIBRARY} ${UCX_UCS_LIBRARY} Threads::Threads
                                             ${CMAKE_DL_LIBS})
  set_target_properties(nccl-net-ucx PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                                ${PROJECT_BINARY_DIR}/lib/rondo)
  install(TARGETS nccl-net-ucx LIBRARY DESTINATION lib/rondo)
else()
  message(STATUS "Building without the UCX plugin")
endif()
