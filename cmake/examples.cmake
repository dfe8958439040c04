# The examples, each with a test of what it prints.
function(add_example name output)
  add_executable(example_${name} examples/${name}.c)
  set_target_properties(example_${name} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  target_link_libraries(example_${name} PRIVATE rondo)
  if(RONDO_TESTS)
    add_test(NAME example_${name} COMMAND example_${name})
    set_tests_properties(example_${name} PROPERTIES LABELS examples TIMEOUT 300
      ENVIRONMENT RONDO_NETWORK=0 # they fork, and sanitizers cannot follow a parent with a thread
      PASS_REGULAR_EXPRESSION "${output}")
  endif()
endfunction()

add_example(all_reduce "^rank 1 has 2 1 10\\.5\nrank 0 has 2 1 10\\.5\n$")
add_example(launched "^1 ranks have the sum 1\n$")
add_example(elastic_training "rank 2 [^\n]* died.*\n3 ranks resume from step 10
after 200 steps: slope 3\\.0000, intercept -2\\.0000\n3 of 4 workers finished\n$")
add_example(keyed_training "after 60 steps: loss 0\\.0[0-9]*, from [0-9.]*
.*all 3 runs gave the same weights, bit for bit\n$")
