# The profiler. NVTX is only headers, which come with the CUDA toolkit.
find_path(RONDO_NVTX_INCLUDE nvtx3/nvToolsExt.h HINTS ENV CUDA_HOME ENV CUDA_PATH
          PATHS /usr/local/cuda PATH_SUFFIXES include)
if(RONDO_NVTX_INCLUDE AND NOT CMAKE_CROSSCOMPILING)
  set_source_files_properties(src/trace/nvtx.c PROPERTIES COMPILE_DEFINITIONS HAVE_NVTX
                              COMPILE_OPTIONS "-idirafter;${RONDO_NVTX_INCLUDE}")
endif()

add_executable(rondo-trace-cost bench/trace_cost.c)
target_link_libraries(rondo-trace-cost PRIVATE rondo)

# The rank that the tests of traces run, and libraries to load into it.
if(RONDO_TESTS)
  add_executable(traced_rank tests/trace/traced_rank.c)
  target_link_libraries(traced_rank PRIVATE rondo Threads::Threads)
  set_target_properties(traced_rank PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_library(nvtx_tool MODULE tests/trace/nvtx_tool.c)
  add_library(fast_clock MODULE tests/trace/fast_clock.c)
  target_link_libraries(fast_clock PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(nvtx_tool fast_clock
                        PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
