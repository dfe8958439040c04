# hwloc is loaded at run time, so only its header is needed here.
option(RONDO_HWLOC "Use hwloc if its header is found" ON)
if(RONDO_HWLOC)
  include(CheckSymbolExists)
  check_symbol_exists(HWLOC_VERSION_MAJOR hwloc.h RONDO_FOUND_HWLOC)
endif()
if(RONDO_HWLOC AND RONDO_FOUND_HWLOC)
  set_property(SOURCE src/topology/nearest.c APPEND PROPERTY COMPILE_DEFINITIONS RONDO_HAS_HWLOC)
endif()
