file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlc_plan STATIC ${sources})
target_link_libraries(mlc_plan PUBLIC mlc_ir)
