file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlc_search STATIC ${sources})
find_package(Threads REQUIRED)
target_link_libraries(mlc_search PUBLIC mlc_passes Threads::Threads)
