// Modules and launches. The real cubin says which kernels there are and what each one needs; the
// source beside it is what runs.
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>

#include "driver.h"

// The parts of a cubin that are NVIDIA's own.
enum { SYMBOL_IS_KERNEL = 0x10, RESERVED_SHARED_BYTES = 1024 };
enum { INFO_SIZED = 4, INFO_MAX_THREADS = 0x05, INFO_REGISTERS = 0x2f };

struct CUfunc_st {
  char *name;
  const HostKernel *host;
  unsigned max_threads, registers, static_shared_bytes, max_dynamic_shared_bytes;
  uint64_t launches;
};

struct CUmod_st {
  void *library;
  int function_count;
  struct CUfunc_st functions[];
};

typedef struct {
  Work work;
  Grid grid;
  uint64_t parameters[];
} Launch;

static const Elf64_Shdr *find_section(const char *cubin, const char *prefix, const char *name) {
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)cubin;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + header->e_shoff);
  size_t length = strlen(prefix);
  for (int i = 0; i < header->e_shnum; i++) {
    const char *title = cubin + sections[header->e_shstrndx].sh_offset + sections[i].sh_name;
    if (strncmp(title, prefix, length) == 0 && strcmp(title + length, name) == 0)
      return &sections[i];
  }
  return NULL;
}

// The words of the first record of this kind, and for this symbol unless that is 0.
static const uint32_t *find_info(const char *cubin, const Elf64_Shdr *section, int kind,
                                 uint32_t symbol) {
  for (size_t at = 0; section && at < section->sh_size;) {
    const unsigned char *record = (const unsigned char *)cubin + section->sh_offset + at;
    const uint32_t *words = (const uint32_t *)(record + 4);
    if (record[0] == INFO_SIZED && record[1] == kind && (!symbol || words[0] == symbol))
      return words;
    at += 4 + (record[0] == INFO_SIZED ? record[2] | record[3] << 8 : 0);
  }
  return NULL;
}

static struct CUfunc_st read_function(const char *cubin, const char *name, uint32_t symbol) {
  const uint32_t *bounds =
      find_info(cubin, find_section(cubin, ".nv.info.", name), INFO_MAX_THREADS, 0);
  const uint32_t *registers =
      find_info(cubin, find_section(cubin, ".nv.info", ""), INFO_REGISTERS, symbol);
  const Elf64_Shdr *shared = find_section(cubin, ".nv.shared.", name);
  unsigned shared_bytes = shared ? shared->sh_size : 0;
  shared_bytes -= shared_bytes >= RESERVED_SHARED_BYTES ? RESERVED_SHARED_BYTES : 0;
  return (struct CUfunc_st){
      .name = strdup(name),
      .max_threads = bounds ? bounds[0] * bounds[1] * bounds[2] : MAX_THREADS,
      .registers = registers ? registers[1] : 0,
      .static_shared_bytes = shared_bytes,
      .max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - shared_bytes,
  };
}

static CUmodule read_module(const char *cubin) {
  const Elf64_Shdr *table = find_section(cubin, ".symtab", "");
  const char *strings = cubin + find_section(cubin, ".strtab", "")->sh_offset;
  const Elf64_Sym *symbols = (const Elf64_Sym *)(cubin + table->sh_offset);
  size_t count = table->sh_size / sizeof *symbols;
  CUmodule module = standin_allocate(sizeof *module + count * sizeof *module->functions);
  for (size_t i = 0; i < count; i++)
    if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC && symbols[i].st_other & SYMBOL_IS_KERNEL)
      module->functions[module->function_count++] =
          read_function(cubin, strings + symbols[i].st_name, i);
  return module;
}

static void free_module(CUmodule module) {
  for (int i = 0; i < module->function_count; i++)
    free(module->functions[i].name);
  if (module->library)
    dlclose(module->library);
  free(module);
}

CUresult cuModuleLoadData(CUmodule *result, const void *data) {
  STANDIN_TRY(standin_check_context());
  STANDIN_TRY(standin_check_no_capture("loading a module"));
  const Image *image = data;
  if (strncmp(data, IMAGE_MAGIC, sizeof image->magic) != 0)
    return standin_reject(CUDA_ERROR_INVALID_IMAGE, "this is no cubin from the NVRTC wrapper");
  if (image->architecture != ARCHITECTURE)
    return standin_reject(CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for sm_%d, not for sm_%d",
                          (int)image->architecture, ARCHITECTURE);
  STANDIN_TRY(standin_take_memory(__func__));
  const char *cubin = (const char *)(image + 1);
  CUmodule module = read_module(cubin);
  const char **names = standin_allocate(module->function_count * sizeof *names);
  for (int i = 0; i < module->function_count; i++)
    names[i] = module->functions[i].name;
  module->library = host_library_load(cubin + image->cubin_bytes, names, module->function_count);
  free(names);
  if (!module->library) {
    free_module(module);
    return CUDA_ERROR_INVALID_IMAGE;
  }
  *result = module;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  CUresult status = cuCtxSynchronize();
  free_module(module);
  return status;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  STANDIN_TRY(standin_check_context());
  for (int i = 0; i < module->function_count; i++)
    if (strcmp(module->functions[i].name, name) == 0) {
      if (!module->functions[i].host) // its code is loaded now
        STANDIN_TRY(standin_take_memory(__func__));
      char symbol[1024];
      snprintf(symbol, sizeof symbol, "standin_kernel_%s", name);
      *function = &module->functions[i];
      (*function)->host = dlsym(module->library, symbol);
      return CUDA_SUCCESS;
    }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  STANDIN_TRY(standin_check_context());
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
    return standin_reject(CUDA_ERROR_NOT_SUPPORTED, "no function attribute %d", attribute);
  if (value < 0 || value + function->static_shared_bytes > MAX_SHARED_BYTES)
    return standin_reject(CUDA_ERROR_INVALID_VALUE, "kernel %s cannot have %d shared bytes",
                          function->name, value);
  function->max_dynamic_shared_bytes = value;
  return CUDA_SUCCESS;
}

static CUresult check_launch(CUfunction function, Dim3 grid, Dim3 block, unsigned shared_bytes) {
  uint64_t threads = (uint64_t)block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > MAX_GRID_YZ ||
      grid.z > MAX_GRID_YZ)
    return standin_reject(CUDA_ERROR_INVALID_VALUE, "kernel %s: a grid of %u x %u x %u",
                          function->name, grid.x, grid.y, grid.z);
  if (!threads || threads > function->max_threads || block.z > MAX_BLOCK_Z)
    return standin_reject(CUDA_ERROR_INVALID_VALUE, "kernel %s: a block of %u x %u x %u",
                          function->name, block.x, block.y, block.z);
  if (shared_bytes > function->max_dynamic_shared_bytes)
    return standin_reject(CUDA_ERROR_INVALID_VALUE, "kernel %s may have %u shared bytes, not %u",
                          function->name, function->max_dynamic_shared_bytes, shared_bytes);
  // Registers are handed out to whole warps, 8 to each thread at a time.
  if ((threads + 31) / 32 * 32 * ((function->registers + 7) / 8 * 8) > REGISTERS_PER_BLOCK)
    return standin_reject(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
                          "kernel %s: %d threads cannot have %u registers each", function->name,
                          (int)threads, function->registers);
  return CUDA_SUCCESS;
}

// A word that points into no device allocation is taken for a number.
static uint64_t word_for_kernel(void *word) {
  return (uintptr_t)(standin_device_bytes(word, 0) ? memory_for_kernel(word) : word);
}

static CUresult run_launch(Work *work) {
  Grid *grid = &((Launch *)work)->grid;
  CUresult status = grid_run(grid);
  standin_spend(1e-6);
  grid->serial++; // for the next launch of its graph
  return status;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
  STANDIN_TRY(standin_check_stream(stream));
  if (!function)
    return CUDA_ERROR_INVALID_HANDLE;
  const HostKernel *host = function->host;
  if (extra || (host->parameter_count && !parameters))
    return standin_reject(CUDA_ERROR_INVALID_VALUE, "parameters must come as a list of pointers");
  Dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  STANDIN_TRY(check_launch(function, grid, block, shared_bytes));
  if (!function->launches) // for its stack
    STANDIN_TRY(standin_take_memory(__func__));

  Launch *launch = standin_allocate(sizeof *launch + host->parameter_count * sizeof(uint64_t));
  launch->work.run = run_launch;
  launch->grid = (Grid){
      host, function->name, grid, block, shared_bytes, function->launches++, launch->parameters};
  for (int i = 0; i < host->parameter_count; i++)
    if (host->is_table)
      launch->parameters[i] = word_for_kernel(((void **)parameters[0])[i]);
    else if (host->is_pointer[i])
      launch->parameters[i] = (uintptr_t)memory_for_kernel(*(void **)parameters[i]);
    else
      memcpy(&launch->parameters[i], parameters[i], host->parameter_bytes[i]);
  standin_enqueue(stream, &launch->work);
  return CUDA_SUCCESS;
}
