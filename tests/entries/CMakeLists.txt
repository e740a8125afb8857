# tests/e2e/test_entry_points.py runs it.
add_executable(third-entry main.c)
target_link_libraries(third-entry mlc_cli m)
add_dependencies(third-entry mlc_runtime_files)
set_target_properties(third-entry PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${MLC_BIN_DIR})
