# Builds the simulator. It leans on GCC's hooks for ThreadSanitizer, so it needs GCC and its g++.
find_program(RONDO_GXX g++)
set(gxx_version 0)
if(RONDO_GXX)
  execute_process(COMMAND ${RONDO_GXX} -dumpversion OUTPUT_VARIABLE gxx_version)
endif()
if(gxx_version VERSION_LESS 11 OR NOT CMAKE_C_COMPILER_ID STREQUAL GNU OR CMAKE_CROSSCOMPILING)
  message(STATUS "Building without the GPU simulator, which needs gcc, and g++ 11 or later")
  return()
endif()

set(sim ${CMAKE_CURRENT_LIST_DIR})
set(sim_folder ${PROJECT_BINARY_DIR}/tests/sim)

# No sanitizer can follow its fibers. It tells ThreadSanitizer what the GPUs do.
file(GLOB driver_sources CONFIGURE_DEPENDS ${sim}/driver/*.c)
add_library(sim_cuda SHARED ${driver_sources} ${sim}/machine.c)
target_include_directories(sim_cuda PRIVATE ${sim}/.. ${PROJECT_SOURCE_DIR}/include ${src})
target_compile_options(sim_cuda PRIVATE -fno-sanitize=all -O2)
target_link_libraries(sim_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS} -Wl,-z,now -Wl,-z,nodelete)
set_target_properties(sim_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                          LIBRARY_OUTPUT_DIRECTORY ${sim_folder})

# The library's own objects, but for the one that holds nvcc's output.
add_library(sim_rondo SHARED $<FILTER:$<TARGET_OBJECTS:rondo_objects>,EXCLUDE,kernel_image>
                             ${sim}/kernel_image.c)
target_include_directories(sim_rondo PRIVATE ${sim}/.. ${src})
target_link_libraries(sim_rondo PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(sim_rondo PRIVATE $<TARGET_PROPERTY:rondo,LINK_OPTIONS>)
add_dependencies(sim_rondo rondo_objects)
set_target_properties(sim_rondo PROPERTIES OUTPUT_NAME rondo SOVERSION ${PROJECT_VERSION_MAJOR}
                                           LIBRARY_OUTPUT_DIRECTORY ${sim_folder})

# cuda/floats.cuh has their types.
foreach(header cuda_bf16.h cuda_fp16.h cuda_fp8.h)
  file(CONFIGURE OUTPUT ${sim_folder}/include/${header} CONTENT "")
endforeach()

set(hooks memcpy memset __assert_fail __tsan_init __tsan_read_range __tsan_write_range)
foreach(access read write volatile_read volatile_write)
  foreach(bytes 1 2 4 8 16)
    list(APPEND hooks __tsan_${access}${bytes})
  endforeach()
endforeach()
list(TRANSFORM hooks PREPEND -Wl,--wrap=)

foreach(module rondo_kernels test_kernels)
  set(object ${sim_folder}/${module}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${RONDO_GXX} -x c++ -std=c++20 -O2 -g1 -fPIC -fno-plt -fvisibility=hidden
            -fno-exceptions -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE
            -fno-builtin-memcpy -fno-builtin-memset -Wstack-usage=8192
            -fsanitize=thread --param=tsan-distinguish-volatile=1
            --param=tsan-instrument-func-entry-exit=0 -Wall -Wextra -Wno-unknown-pragmas
            -Wno-sign-compare $<$<BOOL:${RONDO_WERROR}>:-Werror> -I${PROJECT_SOURCE_DIR}/include
            -I${src} -I${sim}/.. -I${sim_folder}/include -MD -MF ${object}.d
            -c ${sim}/${module}.cu -o ${object}
    DEPENDS ${sim}/${module}.cu
    DEPFILE ${object}.d
    COMMENT "Building ${module} for the simulator"
    COMMAND_EXPAND_LISTS)
  add_library(${module} MODULE ${object})
  target_link_libraries(${module} PRIVATE sim_cuda ${hooks})
  set_target_properties(${module} PROPERTIES PREFIX "" LINKER_LANGUAGE C
                                             LIBRARY_OUTPUT_DIRECTORY ${sim_folder})
endforeach()

add_library(sim_machine STATIC ${sim}/machine.c)
target_include_directories(sim_machine PUBLIC ${sim}/..)

add_executable(rondo-sim ${sim}/command.c ${PROJECT_SOURCE_DIR}/tools/rondo/arguments.c
                         ${src}/util/types.c ${src}/util/text.c)
target_include_directories(rondo-sim PRIVATE ${PROJECT_SOURCE_DIR}/include ${src}
                                             ${PROJECT_SOURCE_DIR}/tools)
target_compile_definitions(rondo-sim PRIVATE
                           SIM_LIBRARY_PATH="${sim_folder}:$<TARGET_FILE_DIR:mock_nvml>")
target_link_libraries(rondo-sim PRIVATE sim_machine)
add_dependencies(rondo-sim sim_rondo rondo_kernels test_kernels mock_nvml)
set_target_properties(rondo-sim PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
