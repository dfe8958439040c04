# The suites of one host again, with each job's ranks spread over hosts; and a benchmark among hosts.
if(RONDO_TESTS)
  function(add_spread_test program placement)
    add_test(NAME ${placement}_${program} COMMAND ${program} ${ARGN}
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${placement}_${program} PROPERTIES LABELS network TIMEOUT 600
      SKIP_RETURN_CODE 77 ENVIRONMENT TEST_HOSTS=${placement})
  endfunction()

  foreach(program collectives groups absence mismatch deadlock shrink start_up)
    add_spread_test(api_${program} halves)
  endforeach()
  add_spread_test(api_resources halves leak_nothing)
  foreach(program hashes absence requests revoke_and_grow)
    add_spread_test(api_${program} interleaved)
  endforeach()

  add_executable(rondo-shaped-link bench/shaped_link.c)
  target_include_directories(rondo-shaped-link PRIVATE src tools)
  target_link_libraries(rondo-shaped-link PRIVATE test_support rondo)
endif()
