# The example, and a test of all that it prints.
add_executable(example_all_reduce examples/all_reduce.c)
set_target_properties(example_all_reduce PROPERTIES
  OUTPUT_NAME all_reduce RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
target_link_libraries(example_all_reduce PRIVATE rondo)

if(RONDO_TESTS)
  add_test(NAME example_all_reduce COMMAND example_all_reduce)
  set_tests_properties(example_all_reduce PROPERTIES LABELS examples TIMEOUT 60
    PASS_REGULAR_EXPRESSION "^rank 1 has 2 1 10\\.5\nrank 0 has 2 1 10\\.5\n$")
endif()
