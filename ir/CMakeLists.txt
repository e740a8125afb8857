file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlc_ir STATIC ${sources})
target_link_libraries(mlc_ir PUBLIC mlc_support)
