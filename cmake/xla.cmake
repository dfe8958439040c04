# What JAX loads on CPUs: a library, and a plugin in Python. `rondo run --jax-cpu` puts their folder
# on PYTHONPATH. It is on no library path.
set(folder lib/rondo/jax)
file(GLOB xla_sources CONFIGURE_DEPENDS src/xla/*.c)
add_library(rondo-xla SHARED ${xla_sources})
target_include_directories(rondo-xla PRIVATE src)
target_link_libraries(rondo-xla PRIVATE rondo Threads::Threads)
target_link_options(rondo-xla PRIVATE -Wl,-Bsymbolic-functions)
set_target_properties(rondo-xla PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder}
                                           INSTALL_RPATH $ORIGIN/../.. BUILD_WITH_INSTALL_RPATH ON)
add_dependencies(rondo_command rondo-xla)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/jax_plugins
     ${PROJECT_BINARY_DIR}/${folder}/jax_plugins SYMBOLIC)

install(TARGETS rondo-xla LIBRARY DESTINATION ${folder})
install(DIRECTORY python/jax_plugins DESTINATION ${folder} PATTERN __pycache__ EXCLUDE)
