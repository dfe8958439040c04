# Only these files may use instructions beyond the baseline: src/reduce/reduce.c asks the CPU first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set_property(SOURCE src/reduce/isa_avx2.c APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mf16c)
  set_property(SOURCE src/reduce/isa_avx512.c APPEND PROPERTY COMPILE_OPTIONS
               -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

# Tracking variables through so much inlining would take much of the build's time.
file(GLOB isa_sources CONFIGURE_DEPENDS src/reduce/isa_*.c)
set_property(SOURCE ${isa_sources} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:RelWithDebInfo>:-g1>)
if(RONDO_SANITIZE)
  set_property(SOURCE ${isa_sources} APPEND PROPERTY COMPILE_DEFINITIONS REDUCE_UNSPECIALIZED)
endif()
