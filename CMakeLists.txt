cmake_minimum_required(VERSION 3.20)
project(mlc VERSION 0.1.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
# Assertions stay on: a compiler that goes on past its own bug emits wrong gradients.
set(CMAKE_C_FLAGS_RELEASE "-O2")

option(MLC_TESTS "Build the tests (needs cmocka)" OFF)
option(MLC_WERROR "Treat warnings as errors" OFF)
option(MLC_SANITIZE "Build with ASan and UBSan" OFF)
option(MLC_FUZZ "Build tests/fuzz with libFuzzer (needs clang; see tools/fuzz)" OFF)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra $<$<BOOL:${MLC_WERROR}>:-Werror>)
if(MLC_SANITIZE)
  set(MLC_SANITIZER_FLAGS -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${MLC_SANITIZER_FLAGS} -g1 -O1 -fno-omit-frame-pointer)
  add_link_options(${MLC_SANITIZER_FLAGS})
endif()
if(MLC_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
include_directories(${PROJECT_SOURCE_DIR})

# The build tree has the shape of an installation: bin/mlc finds its runtime in ../lib/mlc.
set(MLC_BIN_DIR ${PROJECT_BINARY_DIR}/bin)
set(MLC_RUNTIME_DIR ${PROJECT_BINARY_DIR}/lib/mlc)

# The back ends go on finding an MPI that is outside the system's folders.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

include(cmake/embed.cmake)

foreach(folder support ir frontend plan cost passes search codegen runtime cli tools packaging)
  add_subdirectory(${folder})
endforeach()

if(MLC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
