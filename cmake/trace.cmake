# The profiler. NVTX is only headers, which come with the CUDA toolkit.
find_path(RONDO_NVTX_INCLUDE nvtx3/nvToolsExt.h HINTS ENV CUDA_HOME ENV CUDA_PATH
          PATHS /usr/local/cuda PATH_SUFFIXES include)
if(RONDO_NVTX_INCLUDE AND NOT CMAKE_CROSSCOMPILING)
  set_source_files_properties(src/trace/nvtx.c PROPERTIES COMPILE_DEFINITIONS HAVE_NVTX
                              COMPILE_OPTIONS "-idirafter;${RONDO_NVTX_INCLUDE}")
endif()
