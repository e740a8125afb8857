file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlc_ir STATIC ${sources})
target_link_libraries(mlc_ir PUBLIC mlc_support)
# Some switches list every operation, so that a new one does not compile until each has its case.
target_compile_options(mlc_ir PUBLIC -Werror=switch)
