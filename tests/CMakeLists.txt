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
set_property(SOURCE support/reference.c APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all -O3)
# ThreadSanitizer would take the test clock for synchronisation between threads, and miss races.
set_property(SOURCE support/clock.c support/clock_calls.c APPEND PROPERTY COMPILE_OPTIONS
                                                                          -fno-sanitize=all)

include(sim/simulator.cmake)

# So that the simulator can count calls. The files left out run kernels, and hold no driver call.
file(GLOB counted_sources CONFIGURE_DEPENDS sim/driver/*.c)
list(FILTER counted_sources EXCLUDE REGEX "/(access|address_space|blocks|call_counts)\\.c$")
set_property(SOURCE ${counted_sources} APPEND PROPERTY COMPILE_OPTIONS -finstrument-functions)

# ---- The suites. Every FOLDER/test_NAME.c is the program and the test FOLDER_NAME. ----

file(GLOB misnamed CONFIGURE_DEPENDS api/*.c gpu/*.c nccl/*.c network/*.c tools/*.c unit/*.c)
list(FILTER misnamed EXCLUDE REGEX "/test_[^/]*$")
if(misnamed)
  message(FATAL_ERROR "These would never run, since they are not named test_NAME.c: ${misnamed}")
endif()

# Those in unit/ link the library's internals. All others use only what users can.
file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.c)
if(NOT TARGET rondo-sim)
  list(FILTER test_sources EXCLUDE REGEX "^sim/")
else()
  add_library(sim_jobs STATIC sim/jobs.c)
  target_link_libraries(sim_jobs PUBLIC sim_machine test_support rondo)
endif()
file(GLOB client_sources CONFIGURE_DEPENDS clients/*.c)
list(FILTER client_sources EXCLUDE REGEX "/test_[^/]*$")
add_library(test_clients STATIC ${client_sources})
target_link_libraries(test_clients PUBLIC test_support nccl rondo)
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
  if(folder STREQUAL "clients")
    target_link_libraries(${name} PRIVATE test_clients)
  endif()
  if(folder STREQUAL "sim")
    target_link_libraries(${name} PRIVATE sim_jobs)
    add_labelled_test(${name} sim rondo-sim $<TARGET_FILE:${name}>)
  else()
    add_labelled_test(${name} ${folder} ${name})
  endif()
  # Tests run side by side, except those that may use the GPU.
  if(folder MATCHES "clients|gpu|nccl")
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endforeach()

# Where other programs hold the cores, its ten million calls are slow, and still have to be made.
set_tests_properties(api_many_calls PROPERTIES RUN_SERIAL ON TIMEOUT 3600)

# This test stands between the library and each C function that it names in a WRAP line.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS unit/test_failing_calls.c)
file(STRINGS unit/test_failing_calls.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^WRAP[A-Z_]*\\(([a-z0-9_]+),.*" "-Wl,--wrap=\\1")
target_link_options(unit_failing_calls PRIVATE ${wrapped})

# These learn from the library's own source at which sizes the protocols change.
target_sources(gpu_sizes PRIVATE ${src}/exec/gpu/layout.c)
target_include_directories(gpu_sizes PRIVATE ${src})
target_include_directories(gpu_offers PRIVATE ${src})

target_include_directories(xla_library PRIVATE ${src})
target_link_libraries(xla_library PRIVATE rondo-xla)

target_sources(unit_analyze_fuzz PRIVATE fuzz/analyze.c)
target_link_libraries(unit_analyze_fuzz PRIVATE rondo_analyze)

# ---- The suites of one host again, with each job's ranks spread over hosts ----

# The further arguments are the whole names of cases.
function(add_spread_test program placement)
  add_labelled_test(${placement}_${program} network ${program} ${ARGN})
  set_tests_properties(${placement}_${program} PROPERTIES ENVIRONMENT TEST_HOSTS=${placement})
endfunction()

foreach(suite collectives groups absence mismatch many_calls deadlock shrink start_up)
  add_spread_test(api_${suite} halves)
endforeach()
add_spread_test(api_resources halves a_thousand_communicators_leak_nothing)
# It counts mappings exactly, and helper threads' stacks vary. network_helper_threads counts those.
set_property(TEST halves_api_resources APPEND PROPERTY ENVIRONMENT NCCL_SOCKET_NTHREADS=0)
foreach(suite hashes absence requests revoke_and_grow tags)
  add_spread_test(api_${suite} interleaved)
endforeach()

# ---- The suites of gpu/ on simulated GPUs, and those of sim/, which describe their own ----

# `machine` has rondo-sim's flags. The further arguments choose the cases.
function(add_sim_test name machine suite)
  if(TARGET rondo-sim)
    separate_arguments(machine)
    add_labelled_test(sim_${name} sim rondo-sim ${machine} $<TARGET_FILE:gpu_${suite}> ${ARGN})
  endif()
endfunction()

file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/test_*.c)
list(FILTER gpu_sources EXCLUDE REGEX "/test_(collectives|hashes|offers|sizes|streams)\\.c")
foreach(source IN LISTS gpu_sources)
  string(REGEX REPLACE ".*/test_(.*)\\.c" "\\1" suite ${source})
  add_sim_test(${suite} "--gpus 4" ${suite})
endforeach()

# With a GPU each, the settings of the cases that are left out change nothing.
add_sim_test(collectives "--gpus 4" collectives --except each_rank_does_its_share kernels_that_wait
             threads_that_come_late a_late_thread_synchronizes_the_context
             a_paused_kernel_starts_late)
add_sim_test(streams "--gpus 4" streams --except graphs_with_each_rank_doing_its_share
             graphs_with_kernels_that_wait)
# sim_topologies has the hashes for a GPU each.
add_sim_test(hashes "--gpus 1" hashes by_default in_place through_pinned_host_memory)

# These need many channels, which run in changing orders.
add_sim_test(offers "--gpus 1 --sms 16 --delays 1" offers)
add_sim_test(sizes "--gpus 4 --sms 8" sizes)
add_sim_test(many_channels_groups "--gpus 2 --sms 16 --delays 1" groups
             a_group_whose_channels_are_out_of_step)
add_sim_test(many_channels_mapped_memory "--gpus 1 --sms 8 --delays 2" mapped_memory in_groups)
add_sim_test(many_channels_threads "--gpus 1 --sms 12 --delays 1" collectives threads_that_come_late
             a_late_thread_synchronizes_the_context a_paused_kernel_starts_late)
add_sim_test(many_channels_failures "--gpus 2 --sms 32 --delays 1" failures
             a_mismatch_on_many_channels_has_its_number)

# Ranks that share a GPU take other paths.
foreach(suite failures held_streams keyed replays shrink)
  add_sim_test(one_gpu_${suite} "--gpus 1" ${suite})
endforeach()
add_sim_test(one_gpu_collectives "--gpus 1" collectives threads_in_several_processes
             processes_with_one_hardware_queue streams_that_yield)
add_sim_test(one_gpu_streams "--gpus 1" streams a_call_returns_once_enqueued graphs_among_threads
             two_communicators_at_once)
add_sim_test(one_gpu_mapped_memory "--gpus 1" mapped_memory among_processes in_a_graph
             offers_with_different_roots
             one_rank_with_other_memory_stages_all a_rank_that_has_given_up_answers_no_more)
add_sim_test(one_gpu_puts "--gpus 1" puts signals_need_no_window replays_take_turns_with_direct_calls
             an_abort_ends_a_wait_and_all_writes_to_its_windows)
add_sim_test(one_gpu_suspend "--gpus 1" suspend nine_tenths_are_freed cycles_keep_the_bits)
add_sim_test(mps_held_streams "--gpus 1 --mps" held_streams under_mps_the_stream_stays_held)

# For ThreadSanitizer, which can follow GPUs only within one process.
if(TARGET rondo-sim)
  add_labelled_test(sim_threads sim rondo-sim $<TARGET_FILE:sim_topologies> threads_with_a_gpu_each
                    one_pair_without_peer_access)
  # The harness catches their hangs. Their many cases are slow where other programs hold the cores.
  set_tests_properties(sim_collectives sim_hashes sim_topologies PROPERTIES TIMEOUT 3600)
endif()

# With data going through the proxy, as across hosts.
function(add_proxy_test suite)
  add_sim_test(proxy_${suite} "--gpus 4 env RONDO_GPU_SCHEDULE=proxy" ${suite} ${ARGN})
endfunction()

foreach(suite held_streams in_place keyed overlap)
  add_proxy_test(${suite})
endforeach()
add_proxy_test(byte_types among_processes bytes_do_not_join_two_other_types)
add_proxy_test(failures a_killed_rank_is_named an_abort_from_another_thread_with_a_graph_alive
               a_deadlock_shows_its_cycle a_deadlock_of_a_group_with_kernels_that_wait
               a_mismatch_between_replays)
add_proxy_test(streams a_call_returns_once_enqueued a_scalar_on_the_device)
add_proxy_test(trace calls_and_replays_are_traced the_queues_of_a_group_are_traced)

# With each job on two hosts, over a plugin that takes only device memory.
function(add_gpudirect_test suite)
  add_sim_test(gpudirect_${suite} "--gpus 4" ${suite} ${ARGN})
  if(TARGET rondo-sim)
    set_property(TEST sim_gpudirect_${suite} PROPERTY ENVIRONMENT TEST_HOSTS=halves NCCL_NET=Strict
                 NCCL_NET_PLUGIN=${PROJECT_BINARY_DIR}/tests/mocks/libnccl-net-strict.so
                 STRICT_NET_GPU=only NCCL_NET_GDR_LEVEL=SYS)
  endif()
endfunction()

add_gpudirect_test(failures a_mismatch_names_its_rank a_killed_rank_is_named
                   what_was_sent_before_leaving_arrives
                   an_abort_from_another_thread_with_a_graph_alive)
add_gpudirect_test(groups eight_small_sends_need_no_receive a_long_group_in_a_graph
                   a_large_exchange_with_one_hardware_queue)
add_gpudirect_test(held_streams calls_with_an_output a_replay a_replay_after_a_healthy_destroy
                   a_thread_that_is_stuck_in_the_driver)
add_gpudirect_test(keyed replicas abort_and_reset)
add_gpudirect_test(puts replays_take_turns_with_direct_calls)
add_gpudirect_test(shrink after_a_death without_blocking)
add_gpudirect_test(suspend so_they_do_across_hosts)

# ---- The clients that stand for PyTorch and vLLM, on simulated GPUs ----

if(TARGET rondo-sim)
  foreach(suite torch torch_faults vllm)
    add_labelled_test(sim_clients_${suite} sim rondo-sim --gpus 4 $<TARGET_FILE:clients_${suite}>)
  endforeach()
  add_labelled_test(sim_weight_sync_bench sim rondo-sim $<TARGET_FILE:rondo-weight-sync> --bytes 1M
                    --buffer 1M --rounds 1)
endif()

# ---- Cases of other suites again, with encryption ----

function(add_encrypted_test name)
  add_labelled_test(encrypted_${name} network ${ARGN})
  set_property(TEST encrypted_${name} PROPERTY ENVIRONMENT RONDO_ENCRYPT=1 TEST_HOSTS=halves)
endfunction()

add_encrypted_test(deadlock api_deadlock two_large_sends two_receives)
add_encrypted_test(absence api_absence a_killed_rank_is_named a_rank_that_sent_and_went)
add_encrypted_test(links network_links packets_dropped_before_they_leave_are_no_deadlock
                   a_control_connection_that_fails_one_way_fails_both_ends
                   a_late_rank_takes_in_what_a_dead_one_had_sent)
add_sim_test(encrypted "--gpus 4 env RONDO_ENCRYPT=1" proxy replays_among_direct_calls)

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

add_labelled_test(put_bench examples rondo_command run -n 2 $<TARGET_FILE:rondo-put-bench> --largest 8
                  --repeats 1)
set_property(TEST put_bench PROPERTY ENVIRONMENT ASAN_OPTIONS=verify_asan_link_order=0)
add_labelled_test(keyed_bench examples rondo-keyed-bench --repeats 1 --new-names 300)

# ---- Plugins and NVML ----

file(GLOB strict_sources CONFIGURE_DEPENDS plugin/strict_*.c)
add_library(nccl-net-strict MODULE ${strict_sources})
add_library(mock_nvml SHARED plugin/mock_nvml.c)
set_target_properties(mock_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
foreach(version RANGE 1 8)
  add_library(nccl-profiler-strict${version} SHARED plugin/profiler.c)
  target_compile_definitions(nccl-profiler-strict${version} PRIVATE VERSION=${version})
  list(APPEND strict_profilers nccl-profiler-strict${version})
endforeach()
add_dependencies(api_profiler ${strict_profilers} nccl-net-strict)
add_dependencies(gpu_profiler ${strict_profilers})
foreach(target nccl-net-strict mock_nvml ${strict_profilers})
  target_include_directories(${target} PRIVATE . ../include ${src})
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                             ${PROJECT_BINARY_DIR}/tests/mocks)
endforeach()

set_tests_properties(unit_plugin_links PROPERTIES RESOURCE_LOCK gpu)
if(TARGET rondo-sim)
  add_labelled_test(sim_plugin_links sim rondo-sim --gpus 19 $<TARGET_FILE:unit_plugin_links>)
endif()

if(TARGET nccl-net-ucx AND NOT RONDO_SANITIZE STREQUAL thread)
  add_executable(plugin_ucx_ports plugin/ucx_ports.c ../plugins/ucx/ports.c
                                  ../plugins/ucx/options.c ../plugins/ucx/gpu.c)
  target_include_directories(plugin_ucx_ports PRIVATE ${src} ../plugins/ucx ${UCX_INCLUDE_DIR})
  target_link_libraries(plugin_ucx_ports PRIVATE test_support ${UCX_UCT_LIBRARY} ${UCX_UCS_LIBRARY})
  add_labelled_test(plugin_ucx_ports plugin plugin_ucx_ports)
endif()

# ---- What the Python tests start or load ----

add_executable(scripted_job cli/scripted_job.c)
target_link_libraries(scripted_job PRIVATE rondo)

# The command on the simulator, which cannot load the kernels that build/bin/rondo holds.
if(TARGET rondo-sim)
  add_executable(sim_command $<TARGET_OBJECTS:rondo_command> sim/kernel_image.c cli/faulty_calls.c)
  target_include_directories(sim_command PRIVATE .)
  target_link_libraries(sim_command PRIVATE rondo_analyze rondo_internal m
                                            -Wl,--wrap=rondo_recv,--wrap=rondo_all_reduce)
  add_dependencies(sim_command rondo_command rondo-sim)
endif()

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
