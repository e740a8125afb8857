mlc_unit_tests(mlc_frontend mlc_plan)
