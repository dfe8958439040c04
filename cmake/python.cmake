# The Python package's extension. A build outside pip also gets the package, in build/python.
option(RONDO_PYTHON "Build the Python package if Python's headers are found" ON)
if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
elseif(RONDO_PYTHON AND NOT CMAKE_CROSSCOMPILING AND NOT RONDO_SANITIZE)
  find_program(Python_EXECUTABLE python3)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_FOUND)
  message(STATUS "Building without the Python package")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/rondo)
file(GLOB native_sources CONFIGURE_DEPENDS python/native/*.c)
add_library(python_native MODULE ${native_sources})
target_link_libraries(python_native PRIVATE rondo Python::Module Threads::Threads m)
set_target_properties(python_native PROPERTIES
  OUTPUT_NAME _native PREFIX "" SUFFIX .${Python_SOABI}.so LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH $ORIGIN/lib)
# The stable ABI has the buffer protocol from 3.11. A Python without the GIL has no stable ABI.
if(Python_VERSION VERSION_GREATER_EQUAL 3.11 AND NOT Python_SOABI MATCHES "[0-9]t-")
  target_compile_definitions(python_native PRIVATE Py_LIMITED_API=0x030B0000)
  set_target_properties(python_native PROPERTIES SUFFIX .abi3.so)
endif()

if(SKBUILD)
  install(TARGETS python_native DESTINATION .)
  # The PyTorch backend is compiled against it at first use.
  install(FILES include/rondo.h DESTINATION include)
  return()
endif()

file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS python/rondo/[!.]*)
list(FILTER modules EXCLUDE REGEX "__pycache__$")
foreach(target IN LISTS modules ITEMS ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib
        ${PROJECT_SOURCE_DIR}/include)
  cmake_path(GET target FILENAME name)
  file(CREATE_LINK ${target} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/_rondo_autoload
     ${PROJECT_BINARY_DIR}/python/_rondo_autoload SYMBOLIC)

# What pip would write from pyproject.toml, so that PyTorch finds the backend through PYTHONPATH.
set(metadata ${PROJECT_BINARY_DIR}/python/rondo_ccl.dist-info)
file(WRITE ${metadata}/METADATA
     "Metadata-Version: 2.1\nName: rondo-ccl\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch.backends]\nrondo = _rondo_autoload:register\n")
