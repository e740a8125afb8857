file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlc_cost STATIC ${sources})
target_link_libraries(mlc_cost PUBLIC mlc_plan)
