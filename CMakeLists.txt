cmake_minimum_required(VERSION 3.20)

file(STRINGS include/rondo.h version_lines REGEX "define RONDO_VERSION_")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts . version)
project(rondo VERSION ${version} LANGUAGES C)

option(RONDO_CUDA "Build the GPU kernels if nvcc is found" ON)
option(RONDO_TESTS "Build the tests" ON)
option(RONDO_WERROR "Treat warnings as errors" OFF)
set(RONDO_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_definitions(_GNU_SOURCE)
# The bit contract forbids fused multiply-add.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wstrict-prototypes
                    -Wmissing-prototypes -Wvla -Wformat=2)
if(RONDO_WERROR)
  add_compile_options(-Werror)
endif()
if(RONDO_SANITIZE)
  add_compile_options(-fsanitize=${RONDO_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${RONDO_SANITIZE})
endif()

find_package(Threads REQUIRED)
if(RONDO_CUDA)
  find_program(RONDO_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
endif()

# The native library, and the same code as an archive that the command and the unit tests link.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.c)
list(FILTER sources EXCLUDE REGEX "^src/(nccl|xla)/")
add_library(rondo_objects OBJECT ${sources})
target_include_directories(rondo_objects PRIVATE include src)

add_library(rondo_internal STATIC $<TARGET_OBJECTS:rondo_objects>)
target_include_directories(rondo_internal PUBLIC include src)
target_link_libraries(rondo_internal PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(rondo SHARED $<TARGET_OBJECTS:rondo_objects>)
target_include_directories(rondo PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(rondo PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Its threads may outlive a dlclose, so it is never unloaded.
target_link_options(rondo PRIVATE -Wl,-z,nodelete -Wl,-Bsymbolic-functions)
set_target_properties(rondo PROPERTIES VERSION ${PROJECT_VERSION}
                                       SOVERSION ${PROJECT_VERSION_MAJOR})

file(GLOB parts CONFIGURE_DEPENDS cmake/*.cmake)
foreach(part IN LISTS parts)
  include(${part})
endforeach()

if(RONDO_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
