# All but main.c is a library, which the tests link too.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS mlc/*.c)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
add_library(mlc_commands STATIC ${sources} ../runtime/support/host.c
            ../runtime/support/failure.c)
target_link_libraries(mlc_commands PUBLIC mlc_frontend mlc_passes mlc_codegen mlc_ir
                      ${JANSSON_ARCHIVE} ${CMAKE_DL_LIBS})
foreach(family gpt2 llama)
  mlc_embed(mlc_commands ${family}_template
            mlc/import/header.dsl.in mlc/import/${family}.dsl.in mlc/import/footer.dsl.in)
endforeach()
mlc_embed(mlc_commands probe_model mlc/doctor/probe.dsl)
mlc_embed(mlc_commands report_page mlc/report/page/page.html)
mlc_embed(mlc_commands report_style mlc/report/page/style.css)
set(scripts elements charts candidates timeline memory time parameters passes main)
list(TRANSFORM scripts REPLACE ".+" "mlc/report/page/\\0.js")
mlc_embed(mlc_commands report_script ${scripts})
# A trainer links the sanitizers if its runtime was built with them.
target_compile_definitions(mlc_commands PRIVATE $<$<BOOL:${MLC_SANITIZE}>:MLC_SANITIZE>)

add_executable(mlc mlc/main.c)
target_link_libraries(mlc mlc_commands mlc_runtime) # for `mlc help train`
add_dependencies(mlc mlc_runtime_files)
target_compile_definitions(mlc PRIVATE MLC_VERSION="${PROJECT_VERSION}")
set_target_properties(mlc PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${MLC_BIN_DIR})
install(TARGETS mlc RUNTIME DESTINATION bin)

configure_file(mlc-tokenize ${MLC_BIN_DIR}/mlc-tokenize COPYONLY)
install(PROGRAMS mlc-tokenize DESTINATION bin)
file(GLOB tokenize_files CONFIGURE_DEPENDS mlc_tokenize/*.py mlc_tokenize/requirements.txt)
set(tokenize_folder share/mlc/python/mlc_tokenize)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${tokenize_folder})
foreach(file ${tokenize_files})
  configure_file(${file} ${PROJECT_BINARY_DIR}/${tokenize_folder} COPYONLY)
endforeach()
install(FILES ${tokenize_files} DESTINATION ${tokenize_folder})
