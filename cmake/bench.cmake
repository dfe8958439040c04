# The programs in bench/, which time what `rondo bench` does not.
add_executable(rondo-trace-cost bench/trace_cost.c)
add_executable(rondo-keyed-bench bench/keyed.c)
add_executable(rondo-put-bench bench/puts.c)
add_executable(rondo-scale-bench bench/scale.c)
set(programs rondo-trace-cost rondo-keyed-bench rondo-put-bench rondo-scale-bench)
# It times the client that stands for vLLM in the tests.
if(RONDO_TESTS)
  add_executable(rondo-weight-sync bench/weight_sync.c)
  target_link_libraries(rondo-weight-sync PRIVATE test_clients)
  list(APPEND programs rondo-weight-sync)
endif()
foreach(program IN LISTS programs)
  target_sources(${program} PRIVATE tools/rondo/arguments.c tools/rondo/bench/worker.c
                                    src/util/types.c src/util/text.c)
  target_include_directories(${program} PRIVATE src tools)
  target_link_libraries(${program} PRIVATE rondo m)
endforeach()

# It makes its hosts with the tests' tools.
if(RONDO_TESTS)
  add_executable(rondo-shaped-link bench/shaped_link.c)
  target_include_directories(rondo-shaped-link PRIVATE src)
  target_link_libraries(rondo-shaped-link PRIVATE test_support rondo)
endif()

# Its yardstick is OpenSSL as any program uses it. The library itself needs no headers for that.
find_package(OpenSSL 3 QUIET)
if(RONDO_TESTS AND OpenSSL_FOUND AND NOT CMAKE_CROSSCOMPILING)
  add_executable(rondo-encrypted-link bench/encrypted_link.c)
  target_include_directories(rondo-encrypted-link PRIVATE src)
  target_link_libraries(rondo-encrypted-link PRIVATE test_support rondo OpenSSL::SSL)
endif()
