# The soak command, and a short slice of it as a test. It looks for leftovers with the tests' tools.
if(RONDO_TESTS)
  add_executable(rondo-soak bench/soak.c bench/soak_rank.c bench/soak_round.c tools/rondo/arguments.c
                            src/util/types.c src/util/text.c)
  target_include_directories(rondo-soak PRIVATE src tools)
  target_link_libraries(rondo-soak PRIVATE test_support rondo)

  add_test(NAME soak COMMAND rondo-soak --seed 1 --rounds 60 --timeout-ms 2000)
  set_tests_properties(soak PROPERTIES LABELS soak TIMEOUT 300)
endif()
