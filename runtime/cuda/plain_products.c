// Launches the kernels of product.cu, which do what cuBLASLt leaves undone.
#include "runtime/cuda/products.h"

enum { PACK_BYTES = 16 };

extern const char plain_product_text[];

_Static_assert(FORMAT_BF16 == 2 && FORMAT_F16 == 3 && FORMAT_F32 == 4,
               "product.cu has these numbers");

bool plain_products_load(Device *device) {
  return device->plain_products ||
         module_load(device, "product.cu", plain_product_text, &device->plain_products);
}

bool plain_product_run(Device *device, const MlcProduct *product, const void *a, const void *b,
                       void *c, const void *addend) {
  // clang-format off
  int64_t arguments[MOST_HELPER_ARGUMENTS] = {
      (intptr_t)a, (intptr_t)b, (intptr_t)c, product->batch, product->m, product->n, product->k,
      product->a.batch_stride, product->a.row_stride, product->a.column_stride,
      product->b.batch_stride, product->b.row_stride, product->b.column_stride,
      product->c.batch_stride, product->c.row_stride, product->c.column_stride,
      product->a.format, product->c.format, (intptr_t)addend};
  // clang-format on
  return module_launch(device, device->plain_products, "product",
                       product->batch * product->m * product->n, arguments);
}

bool plain_bias_add(Device *device, const MlcProduct *product, void *c, const void *bias) {
  int64_t arguments[MOST_HELPER_ARGUMENTS] = {
      (intptr_t)c, (intptr_t)bias,        product->m,
      product->n,  product->c.row_stride, product->c.format};
  const int lanes = PACK_BYTES / format_bytes(product->c.format);
  const bool in_packs = (arguments[0] | arguments[1]) % PACK_BYTES == 0 &&
                        (product->n | product->c.row_stride) % lanes == 0;
  return module_launch(device, device->plain_products, in_packs ? "add_bias_in_packs" : "add_bias",
                       product->m * product->n / (in_packs ? lanes : 1), arguments);
}
