# Every C test, and every program or library that a test loads. pytest finds the others by itself.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(src ${PROJECT_SOURCE_DIR}/src)

# The further arguments are the command.
function(add_labelled_test name label)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 600 SKIP_RETURN_CODE 77)
endfunction()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . ../include)
target_link_libraries(test_support PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)
# The reference is no code under test, and a sanitizer would spend most of its time there.
set_property(SOURCE support/reference.c APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
# ThreadSanitizer would take the test clock for synchronisation between threads, and miss races.
set_property(SOURCE support/clock.c support/clock_calls.c APPEND PROPERTY COMPILE_OPTIONS
                                                                          -fno-sanitize=all)

# ---- The suites. Every FOLDER/test_NAME.c is the program and the test FOLDER_NAME. ----

file(GLOB misnamed CONFIGURE_DEPENDS api/*.c gpu/*.c nccl/*.c network/*.c tools/*.c unit/*.c)
list(FILTER misnamed EXCLUDE REGEX "/test_[^/]*$")
if(misnamed)
  message(FATAL_ERROR "These would never run, since they are not named test_NAME.c: ${misnamed}")
endif()

# Those in unit/ link the library's internals. All others use only what users can.
file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.c)
foreach(source IN LISTS test_sources)
  string(REGEX REPLACE "/.*" "" folder ${source})
  string(REGEX REPLACE "/test_(.*)\\.c" "_\\1" name ${source})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  if(folder STREQUAL unit)
    target_link_libraries(${name} PRIVATE rondo_internal)
  else()
    target_link_libraries(${name} PRIVATE rondo nccl)
  endif()
  add_labelled_test(${name} ${folder} ${name})
  # Tests run side by side, except those that may use the GPU.
  if(folder MATCHES "gpu|nccl")
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endforeach()

# Where other programs hold the cores, its ten million calls are slow, and still have to be made.
set_tests_properties(api_mismatch PROPERTIES TIMEOUT 3600)

# This test stands between the library and each C function that it names in a WRAP line.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS unit/test_failing_calls.c)
file(STRINGS unit/test_failing_calls.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^WRAP[A-Z_]*\\(([a-z0-9_]+),.*" "-Wl,--wrap=\\1")
target_link_options(unit_failing_calls PRIVATE ${wrapped})

target_sources(unit_analyze_fuzz PRIVATE fuzz/analyze.c)
target_link_libraries(unit_analyze_fuzz PRIVATE rondo_analyze)

# ---- The suites of one host again, with each job's ranks spread over hosts ----

# The further arguments are the whole names of cases.
function(add_spread_test program placement)
  add_labelled_test(${placement}_${program} network ${program} ${ARGN})
  set_tests_properties(${placement}_${program} PROPERTIES ENVIRONMENT TEST_HOSTS=${placement})
endfunction()

foreach(suite collectives groups absence mismatch deadlock shrink start_up)
  add_spread_test(api_${suite} halves)
endforeach()
add_spread_test(api_resources halves a_thousand_communicators_leak_nothing)
foreach(suite hashes absence requests revoke_and_grow)
  add_spread_test(api_${suite} interleaved)
endforeach()

# ---- Cases of gpu/ on a mock of the driver, with data going through the proxy as across hosts ----

set(mock_folder ${PROJECT_BINARY_DIR}/tests/mock)
add_library(mock_cuda SHARED gpu/mock/device.c gpu/mock/streams.c gpu/mock/unsupported.c)
target_include_directories(mock_cuda PRIVATE ../include ${src})
target_link_libraries(mock_cuda PRIVATE Threads::Threads)
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                                           LIBRARY_OUTPUT_DIRECTORY ${mock_folder})

# The further arguments are the whole names of cases.
function(add_mock_test suite)
  add_executable(mock_${suite} gpu/test_${suite}.c gpu/mock/kernel_image.c)
  set_target_properties(mock_${suite} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${mock_folder})
  target_link_libraries(mock_${suite} PRIVATE test_support rondo_internal)
  add_dependencies(mock_${suite} mock_cuda)
  add_labelled_test(mock_${suite} mock mock_${suite} ${ARGN})
  set_tests_properties(mock_${suite} PROPERTIES
                       ENVIRONMENT "LD_LIBRARY_PATH=${mock_folder};RONDO_GPU_SCHEDULE=proxy")
endfunction()

add_mock_test(byte_types among_processes bytes_do_not_join_two_other_types)
add_mock_test(ferry)
add_mock_test(failures a_killed_rank_is_named an_abort_from_another_thread_with_a_graph_alive
              a_deadlock_shows_its_cycle a_deadlock_of_a_group_at_the_trays
              a_mismatch_between_replays)
add_mock_test(held_streams)
add_mock_test(in_place)
add_mock_test(overlap)
add_mock_test(replays)
add_mock_test(streams a_call_returns_once_enqueued a_scalar_on_the_device)
add_mock_test(trace calls_and_replays_are_traced the_queues_of_a_group_are_traced)
add_mock_test(keyed)

# ---- The examples, by what they print, and short runs of the soak and of a benchmark ----

function(add_example_test name output)
  add_labelled_test(example_${name} examples example_${name})
  set_tests_properties(example_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${output}"
    ENVIRONMENT RONDO_NETWORK=0) # they fork, and sanitizers cannot follow a parent with a thread
endfunction()

add_example_test(all_reduce "^rank 1 has 2 1 10\\.5\nrank 0 has 2 1 10\\.5\n$")
add_example_test(launched "^1 ranks have the sum 1\n$")
add_example_test(elastic_training "rank 2 [^\n]* died.*\n3 ranks resume from step 10
after 200 steps: slope 3\\.0000, intercept -2\\.0000\n3 of 4 workers finished\n$")
add_example_test(keyed_training "after 60 steps: loss 0\\.0[0-9]*, from [0-9.]*
.*all 3 runs gave the same weights, bit for bit\n$")
if(TARGET example_gpu_all_reduce)
  add_labelled_test(example_gpu_all_reduce examples rondo_command run -n 2
                    $<TARGET_FILE:example_gpu_all_reduce>)
  set_tests_properties(example_gpu_all_reduce PROPERTIES SKIP_REGULAR_EXPRESSION "needs a GPU"
                       ENVIRONMENT ASAN_OPTIONS=verify_asan_link_order=0)
endif()

add_executable(rondo-soak soak/soak.c soak/soak_rank.c soak/soak_round.c ../tools/rondo/arguments.c
                          ${src}/util/types.c ${src}/util/text.c)
target_include_directories(rondo-soak PRIVATE ${src} ../tools)
target_link_libraries(rondo-soak PRIVATE test_support rondo)
set_target_properties(rondo-soak PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_labelled_test(soak soak rondo-soak --seed 1 --rounds 60 --timeout-ms 2000)

add_labelled_test(keyed_bench examples rondo-keyed-bench --repeats 1 --new-names 300)

# ---- Network plugins and NVML ----

file(GLOB strict_sources CONFIGURE_DEPENDS plugin/strict_*.c)
add_library(nccl-net-strict MODULE ${strict_sources})
add_library(mock_nvml SHARED plugin/mock_nvml.c)
set_target_properties(mock_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
foreach(target nccl-net-strict mock_nvml)
  target_include_directories(${target} PRIVATE ${src})
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                             ${PROJECT_BINARY_DIR}/tests/mocks)
endforeach()

if(TARGET nccl-net-ucx AND NOT RONDO_SANITIZE STREQUAL thread)
  find_library(UCX_UCT_LIBRARY uct REQUIRED)
  add_executable(plugin_ucx_ports plugin/ucx_ports.c ../plugins/ucx/ports.c
                                  ../plugins/ucx/options.c)
  target_include_directories(plugin_ucx_ports PRIVATE ${src} ../plugins/ucx ${UCX_INCLUDE_DIR})
  target_link_libraries(plugin_ucx_ports PRIVATE test_support ${UCX_UCT_LIBRARY} ${UCX_UCS_LIBRARY})
  add_labelled_test(plugin_ucx_ports plugin plugin_ucx_ports)
endif()

# ---- What the Python tests start or load ----

add_executable(scripted_job cli/scripted_job.c)
target_link_libraries(scripted_job PRIVATE rondo)

add_executable(traced_rank trace/traced_rank.c)
target_link_libraries(traced_rank PRIVATE test_support rondo)
add_library(nvtx_tool MODULE trace/nvtx_tool.c)

# ---- The analyser's coverage-guided fuzzer, for Clang and -fsanitize=fuzzer-no-link ----

if(RONDO_SANITIZE MATCHES fuzzer-no-link)
  add_executable(fuzz_analyze fuzz/analyze.c)
  target_include_directories(fuzz_analyze PRIVATE .)
  target_link_libraries(fuzz_analyze PRIVATE rondo_analyze -fsanitize=fuzzer)
  set_target_properties(fuzz_analyze PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
