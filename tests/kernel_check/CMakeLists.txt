# tests/e2e/test_kernels.py runs it on each back end.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(kernel-check ${sources})
mlc_embed(kernel-check tile_counter_text tile_counter.cu)
target_link_libraries(kernel-check mlc_cli m)
add_dependencies(kernel-check mlc_runtime_files)
set_target_properties(kernel-check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${MLC_BIN_DIR})
