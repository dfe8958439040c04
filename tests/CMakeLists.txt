# Every test_*.c is a program and a test, labelled with its folder's name. Those in unit/ link the
# library's internals; all others use only what users can.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . ../include)
target_link_libraries(test_support PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)
# The reference is no code under test, and a sanitizer would spend most of its time there.
set_property(SOURCE support/reference.c APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)

file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.c)
foreach(source IN LISTS test_sources)
  string(REGEX REPLACE "/.*" "" folder ${source})
  string(REGEX REPLACE "/test_(.*)\\.c" "_\\1" name ${source})
  add_executable(${name} ${source})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(${name} PRIVATE test_support)
  if(folder STREQUAL unit)
    target_link_libraries(${name} PRIVATE rondo_internal)
  else()
    target_link_libraries(${name} PRIVATE rondo $<TARGET_NAME_IF_EXISTS:nccl>)
  endif()
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS ${folder} TIMEOUT 600 SKIP_RETURN_CODE 77)
  # Tests run side by side, except those that may use the GPU.
  if(folder MATCHES "gpu|nccl")
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endforeach()

# This test stands between the library and each C function that it names in a WRAP line.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS unit/test_failing_calls.c)
file(STRINGS unit/test_failing_calls.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^WRAP[A-Z_]*\\(([a-z0-9_]+),.*" "-Wl,--wrap=\\1")
target_link_options(unit_failing_calls PRIVATE ${wrapped})
target_sources(unit_failing_calls PRIVATE ../src/base/version.c)
target_sources(unit_recorder PRIVATE ../src/base/version.c)
target_sources(unit_gpu_peers PRIVATE ../src/base/version.c)

target_sources(unit_analyze_fuzz PRIVATE fuzz/analyze.c)
target_link_libraries(unit_analyze_fuzz PRIVATE rondo_analyze)
target_sources(unit_wire PRIVATE ../src/base/version.c)
target_sources(unit_loans PRIVATE ../src/base/version.c)
target_sources(unit_mirror PRIVATE ../src/base/version.c)
target_sources(unit_notice PRIVATE ../src/base/version.c)
