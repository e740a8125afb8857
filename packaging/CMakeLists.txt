# What is installed beside the programs, and the packages that `cpack` makes of it all.
set(manual ${PROJECT_BINARY_DIR}/share/man/man1/mlc.1)
add_custom_command(
  OUTPUT ${manual}
  COMMAND ${CMAKE_COMMAND} -DMLC=$<TARGET_FILE:mlc> -DVERSION=${PROJECT_VERSION} -DOUTPUT=${manual}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/manual.cmake
  DEPENDS mlc manual.cmake mlc.1.in
  VERBATIM)
add_custom_target(mlc_manual ALL DEPENDS ${manual})
install(FILES ${manual} DESTINATION share/man/man1)

install(FILES completion/mlc.bash DESTINATION share/bash-completion/completions RENAME mlc)
# Under /usr, Debian's zsh looks in the first. Every other zsh looks in the second.
foreach(folder vendor-completions site-functions)
  install(FILES completion/mlc.zsh DESTINATION share/zsh/${folder} RENAME _mlc)
endforeach()
install(DIRECTORY vim/ DESTINATION share/vim/vimfiles)
install(DIRECTORY vscode ../examples ../docs DESTINATION share/mlc PATTERN __pycache__ EXCLUDE)
install(FILES ../README.md ../LICENSE DESTINATION share/mlc)
install(FILES ../frontend/prelude.dsl DESTINATION share/mlc/frontend)

install(FILES ../LICENSE DESTINATION share/doc/mlc RENAME copyright)
# lib/mlc holds copies of these libraries.
foreach(package libjansson-dev librhash-dev zlib1g-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION share/doc/mlc
          RENAME copyright.${package} OPTIONAL)
endforeach()

set(CPACK_GENERATOR TGZ)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_FILE_NAME mlc-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The mlc authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "compiler from a model file to a distributed trainer")
set(CPACK_PACKAGE_DESCRIPTION
    "mlc adds gradients, mixed precision, parallelism and communication to a short
model file. The trainers that it writes run on NVIDIA GPUs, and on CPUs over MPI.")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_SOURCE_DIR}/permissions.cmake)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# dpkg-shlibdeps finds the libraries. These are the programs that mlc and its trainers start.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "gcc, libc6-dev")
if(TARGET mlc_mpi)
  string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", openmpi-bin")
endif()
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-venv) # for mlc-tokenize
include(CPack)
