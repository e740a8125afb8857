mlc_unit_tests(mlc_cli)
