// A wrapper around the real NVRTC, which does all the compiling. It only packs the source beside
// each cubin, because the stand-in driver runs the source.
#include <dlfcn.h>
#include <glob.h>
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

#include "standin.h"

struct _nvrtcProgram {
  nvrtcProgram real;
  char *source;
  int architecture;
};

// NVRTC asks the loader for its other half by name, and the loader may not know the folder.
static void *open_real_library(void) {
  char pattern[sizeof REAL_NVRTC + 32];
  snprintf(pattern, sizeof pattern, "%.*s-builtins.so.*.*",
           (int)(sizeof REAL_NVRTC - sizeof ".so.13"), REAL_NVRTC);
  glob_t matches;
  if (glob(pattern, 0, NULL, &matches) == 0)
    dlopen(matches.gl_pathv[0], RTLD_NOW);
  globfree(&matches);
  return dlopen(REAL_NVRTC, RTLD_NOW);
}

static void *real_symbol(const char *name) {
  static void *library;
  if (!library)
    library = open_real_library();
  void *symbol = library ? dlsym(library, name) : NULL;
  if (!symbol) {
    fprintf(stderr, "stand-in: %s\n", dlerror());
    exit(1);
  }
  return symbol;
}

#define REAL(name) ((__typeof__(&(name)))real_symbol(#name))

nvrtcResult nvrtcVersion(int *major, int *minor) {
  return REAL(nvrtcVersion)(major, minor);
}

nvrtcResult nvrtcGetNumSupportedArchs(int *count) {
  return REAL(nvrtcGetNumSupportedArchs)(count);
}

nvrtcResult nvrtcGetSupportedArchs(int *architectures) {
  return REAL(nvrtcGetSupportedArchs)(architectures);
}

const char *nvrtcGetErrorString(nvrtcResult result) {
  return REAL(nvrtcGetErrorString)(result);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *name,
                               int header_count, const char *const *headers,
                               const char *const *header_names) {
  nvrtcProgram real;
  STANDIN_TRY(REAL(nvrtcCreateProgram)(&real, source, name, header_count, headers, header_names));
  *program = standin_allocate(sizeof **program);
  **program = (struct _nvrtcProgram){.real = real, .source = strdup(source)};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
  STANDIN_TRY(REAL(nvrtcDestroyProgram)(&(*program)->real));
  free((*program)->source);
  free(*program);
  *program = NULL;
  return NVRTC_SUCCESS;
}

// A cubin is never run here, and is read only for its kernels' limits. Launch bounds cap a kernel's
// registers at any level of optimization, so where all have them, NVRTC's fast path (12.9 and
// later) will do, in half the time. test_nvrtc.py compiles kernels as a trainer on a GPU does.
static bool compiles_fast(nvrtcProgram program) {
  static const char bounded[] = "__global__ void __launch_bounds__";
  for (const char *at = program->source; (at = strstr(at, "__global__")); at++)
    if (strncmp(at, bounded, strlen(bounded)) != 0)
      return false;
  int major = 0, minor = 0;
  REAL(nvrtcVersion)(&major, &minor);
  return major * 100 + minor >= 1209;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
  for (int i = 0; i < count; i++) {
    const char *architecture = strstr(options[i], "=sm_");
    if (architecture)
      program->architecture = (int)strtol(architecture + strlen("=sm_"), NULL, 10);
  }
  const char *all[count + 1];
  for (int i = 0; i < count; i++)
    all[i] = options[i];
  all[count] = "--Ofast-compile=mid";
  return REAL(nvrtcCompileProgram)(program->real, count + compiles_fast(program), all);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *bytes) {
  return REAL(nvrtcGetProgramLogSize)(program->real, bytes);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
  return REAL(nvrtcGetProgramLog)(program->real, log);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *bytes) {
  STANDIN_TRY(REAL(nvrtcGetCUBINSize)(program->real, bytes));
  if (*bytes)
    *bytes += sizeof(Image) + strlen(program->source) + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *cubin) {
  size_t bytes;
  STANDIN_TRY(REAL(nvrtcGetCUBINSize)(program->real, &bytes));
  if (!bytes)
    return NVRTC_SUCCESS;
  Image image = {IMAGE_MAGIC, program->architecture, bytes};
  memcpy(cubin, &image, sizeof image);
  strcpy(cubin + sizeof image + bytes, program->source);
  return REAL(nvrtcGetCUBIN)(program->real, cubin + sizeof image);
}
