# The job that the tests of `rondo status` look at.
if(RONDO_TESTS)
  add_executable(scripted_job tests/cli/scripted_job.c)
  set_target_properties(scripted_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(scripted_job PRIVATE rondo)
endif()
