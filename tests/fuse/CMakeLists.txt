mlc_unit_tests(mlc_frontend mlc_search mlc_codegen ${CMAKE_DL_LIBS})
