file(GLOB sources CONFIGURE_DEPENDS *.c host/*.c lower/*.c)
add_library(mlc_codegen STATIC ${sources})
target_link_libraries(mlc_codegen PUBLIC mlc_cost)

mlc_embed(mlc_codegen sort_c_text text/sort_common.inc text/sort.c)
mlc_embed(mlc_codegen sort_cuda_text text/sort_common.inc text/sort.cu)
mlc_embed(mlc_codegen prelude_c_text text/prelude.c text/prelude_common.inc)
mlc_embed(mlc_codegen prelude_cuda_text text/prelude.cu text/prelude_common.inc)
mlc_embed(mlc_codegen attention_c_text text/attention_tiles.c text/attention.c)
mlc_embed(mlc_codegen attention_cuda_text text/attention.cu)
mlc_embed(mlc_codegen tensor_core_cuda_text text/tensor_core.cu text/attention_walk.cu
          text/attention_tensor_core.cu)
mlc_embed(mlc_codegen loops_c_text text/loops.c)
