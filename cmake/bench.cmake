# The programs in bench/, which time what `rondo bench` does not.
add_executable(rondo-trace-cost bench/trace_cost.c)
target_link_libraries(rondo-trace-cost PRIVATE rondo)

add_executable(rondo-keyed-bench bench/keyed.c tools/rondo/arguments.c src/util/types.c
                                 src/util/text.c)
target_include_directories(rondo-keyed-bench PRIVATE src tools)
target_link_libraries(rondo-keyed-bench PRIVATE rondo)

# It makes its hosts with the tests' tools.
if(RONDO_TESTS)
  add_executable(rondo-shaped-link bench/shaped_link.c)
  target_include_directories(rondo-shaped-link PRIVATE src)
  target_link_libraries(rondo-shaped-link PRIVATE test_support rondo)
endif()
