# tools/validate-cost runs it.
add_executable(reprice reprice.c)
target_link_libraries(reprice mlc_cli)
set_target_properties(reprice PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${MLC_BIN_DIR})

add_executable(cost_test_cost test_cost.c)
target_link_libraries(cost_test_cost mlc_cli ${CMOCKA_LIBRARY})
add_test(NAME cost/test_cost COMMAND cost_test_cost)
