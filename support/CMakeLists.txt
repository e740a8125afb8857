file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlc_support STATIC ${sources})
target_link_libraries(mlc_support PUBLIC m)
