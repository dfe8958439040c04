# Compiles the kernels into one fat binary, which kernel_image.c embeds. Nothing links to CUDA.
set(RONDO_CUDA_ARCHITECTURES "70;75;80;90;100;120" CACHE STRING
    "GPU architectures to build machine code for; others compile the PTX when they first load it")

if(NOT RONDO_CUDA OR NOT RONDO_NVCC)
  message(STATUS "Building without GPU kernels")
  return()
endif()

execute_process(COMMAND ${RONDO_NVCC} --list-gpu-code OUTPUT_VARIABLE known_architectures)
execute_process(COMMAND ${RONDO_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX REPLACE ".*release ([0-9]+).*" "\\1" nvcc_major "${nvcc_banner}")
set(nvcc_options -fatbin -std=c++17 -O3 --fmad=false --threads 0 -Xfatbin=-compress-all
                 -Wno-deprecated-gpu-targets -gencode arch=compute_75,code=compute_75)
set(built_architectures "")
foreach(architecture IN LISTS RONDO_CUDA_ARCHITECTURES)
  if(known_architectures MATCHES "sm_${architecture}\n")
    list(APPEND nvcc_options -gencode arch=compute_${architecture},code=sm_${architecture})
    string(APPEND built_architectures "sm_${architecture} ")
  endif()
endforeach()
if(RONDO_WERROR)
  list(APPEND nvcc_options -Werror all-warnings)
endif()

set(kernel_image ${PROJECT_BINARY_DIR}/kernels.fatbin)
set(kernel_source ${PROJECT_SOURCE_DIR}/src/exec/gpu/kernels/kernels.cu)
add_custom_command(
  OUTPUT ${kernel_image}
  COMMAND ${RONDO_NVCC} ${nvcc_options} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
          -MD -MF ${kernel_image}.d -o ${kernel_image} ${kernel_source}
  DEPENDS ${kernel_source}
  DEPFILE ${kernel_image}.d
  COMMENT "Building the GPU kernels")
set(image_definitions "KERNEL_IMAGE_PATH=\"${kernel_image}\"" NVCC_MAJOR=${nvcc_major}
                      "KERNEL_ARCHITECTURES=\"${built_architectures}compute_75\"")
set_source_files_properties(src/exec/gpu/kernels/kernel_image.c PROPERTIES
  OBJECT_DEPENDS ${kernel_image}
  COMPILE_DEFINITIONS "${image_definitions}")
