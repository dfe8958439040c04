# The benchmark of keyed collectives, and a short run of it as a test.
if(RONDO_TESTS)
  add_executable(rondo-keyed-bench bench/keyed.c tools/rondo/arguments.c src/util/types.c
                                   src/util/text.c)
  target_include_directories(rondo-keyed-bench PRIVATE src tools)
  target_link_libraries(rondo-keyed-bench PRIVATE rondo)

  add_test(NAME keyed_bench COMMAND rondo-keyed-bench --repeats 1 --new-names 300)
  set_tests_properties(keyed_bench PROPERTIES LABELS examples TIMEOUT 300)
endif()
