file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlc_passes STATIC ${sources})
target_link_libraries(mlc_passes PUBLIC mlc_cost)
