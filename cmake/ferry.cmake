# Runs cases of tests/gpu on a mock of the driver, with data going through the proxy as it does
# across hosts. On a GPU, RONDO_GPU_SCHEDULE=proxy sends all of tests/gpu that way.
if(NOT RONDO_TESTS)
  return()
endif()

set(mock_folder ${PROJECT_BINARY_DIR}/tests/mock)
add_library(mock_cuda SHARED tests/gpu/mock/device.c tests/gpu/mock/streams.c
                             tests/gpu/mock/unsupported.c)
target_include_directories(mock_cuda PRIVATE include src)
target_link_libraries(mock_cuda PRIVATE Threads::Threads)
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                                           LIBRARY_OUTPUT_DIRECTORY ${mock_folder})

# The further arguments select cases.
function(add_mock_test suite)
  add_executable(mock_${suite} tests/gpu/test_${suite}.c tests/gpu/mock/kernel_image.c
                               src/util/version.c)
  set_target_properties(mock_${suite} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${mock_folder})
  target_link_libraries(mock_${suite} PRIVATE test_support rondo_internal)
  add_dependencies(mock_${suite} mock_cuda)
  add_test(NAME mock_${suite} COMMAND mock_${suite} ${ARGN})
  set_tests_properties(mock_${suite} PROPERTIES LABELS mock TIMEOUT 600
                       ENVIRONMENT "LD_LIBRARY_PATH=${mock_folder};RONDO_GPU_SCHEDULE=proxy")
endfunction()

add_mock_test(byte_types among_processes bytes_do_not)
add_mock_test(ferry)
add_mock_test(failures a_killed_rank an_abort_from a_deadlock a_mismatch_between_replays)
add_mock_test(held_streams)
add_mock_test(in_place)
add_mock_test(overlap)
add_mock_test(streams a_call_returns a_scalar_on_the_device)
add_mock_test(trace calls_and_replays the_lanes_of_a_group)
add_mock_test(keyed)
