# The drop-in. It has a folder of its own, so that it shadows NVIDIA's library only on request.
file(GLOB nccl_sources CONFIGURE_DEPENDS src/nccl/*.c)
add_library(nccl SHARED ${nccl_sources})
target_include_directories(nccl PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/nccl>
                                PRIVATE src)
target_link_libraries(nccl PRIVATE rondo ${CMAKE_DL_LIBS})
# Saves a jump on every call of the native library.
target_compile_options(nccl PRIVATE -fno-plt)
# The wrappers there must end in a jump, whatever the build type.
set_property(SOURCE src/nccl/dlopen.c APPEND PROPERTY COMPILE_OPTIONS
             -O2 -foptimize-sibling-calls -fno-sanitize=all)
# Its functions call each other, never those of another libnccl.so.2 or of a profiler.
target_link_options(nccl PRIVATE -Wl,-Bsymbolic-functions)
set_target_properties(nccl PROPERTIES SOVERSION 2
                                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/rondo)
