// `mlc doctor`: looks for each compiler, library and launcher that a trainer may need, and says
// what is lost without it. With --measure or --cluster, it writes a cluster file instead.
#include "cli/doctor/doctor.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cluster_file.h"
#include "cli/messages.h"
#include "cost/estimate.h"
#include "runtime/support/host.h"

// What is lost without something, and the way to get it.
typedef struct {
  const char *name, *cost, *remedy;
} Need;

static void print_found(const char *name, const char *detail) {
  printf("  found    %-14s %s\n", name, detail);
}

static void print_missing(Need need) {
  printf("  missing  %-14s %s\n  %-23s %s\n", need.name, need.cost, "", need.remedy);
}

// NULL if it is not on the PATH.
static const char *find_program(const char *name, Arena *arena) {
  const char *path = getenv("PATH");
  for (char *rest = arena_strdup(arena, path ? path : "/bin:/usr/bin"); rest;) {
    const char *folder = strsep(&rest, ":");
    const char *file = arena_printf(arena, "%s/%s", *folder ? folder : ".", name);
    struct stat status;
    if (stat(file, &status) == 0 && S_ISREG(status.st_mode) && access(file, X_OK) == 0)
      return file;
  }
  return NULL;
}

static void check_program(Need need, Arena *arena) {
  const char *path = find_program(need.name, arena);
  if (path)
    print_found(need.name, path);
  else
    print_missing(need);
}

// It stays loaded, as in a trainer. On failure `cause` says why.
static void *load_back_end(const Runtime *runtime, const char *name, const char **cause,
                           Arena *arena) {
  const char *path = arena_printf(arena, "%s/libmlc_%s.so", runtime->folder, name);
  void *library = dlopen(path, RTLD_NOW);
  if (!library)
    *cause = access(path, F_OK) == 0 ? arena_strdup(arena, dlerror()) : "mlc was built without it";
  return library;
}

// `symbol` is one of the library that the back end depends on.
static void check_back_end(const Runtime *runtime, const char *name, const char *symbol, Need need,
                           Arena *arena) {
  const char *cause = NULL;
  void *library = load_back_end(runtime, name, &cause, arena);
  Dl_info info = {.dli_fname = ""};
  if (library) {
    dladdr(dlsym(library, symbol), &info);
    print_found(need.name, info.dli_fname);
    return;
  }
  need.remedy = arena_printf(arena, "%s; %s", cause, need.remedy);
  print_missing(need);
}

bool has_mpi(const Runtime *runtime, Arena *arena) {
  const char *cause;
  return load_back_end(runtime, "mpi", &cause, arena) && find_program("mpirun", arena);
}

bool survey_cuda(const Runtime *runtime, CudaSurvey *survey, Arena *arena) {
  const char *cause = "it is from another version of mlc";
  void *library = load_back_end(runtime, "cuda", &cause, arena);
  CudaSurveyor *surveyor = library ? (CudaSurveyor *)dlsym(library, "mlc_survey_cuda") : NULL;
  *survey = (CudaSurvey){0};
  if (surveyor)
    surveyor(survey);
  else
    failure_set(&survey->libraries[LIBRARY_DRIVER].failure, "%s; install mlc again", cause);
  return surveyor;
}

static void check_cuda(const Runtime *runtime, Arena *arena) {
  static const char no_gpu[] = "trainers cannot use a GPU";
  static const Need needs[SURVEYED_LIBRARIES] = {
      [LIBRARY_DRIVER] = {"NVIDIA driver", "trainers run on the CPU", NULL},
      [LIBRARY_NVRTC] = {"NVRTC", no_gpu, NULL},
      [LIBRARY_BLAS] = {"cuBLASLt", no_gpu, NULL},
      [LIBRARY_NCCL] = {"NCCL", "trainers can use only one GPU", NULL},
      [LIBRARY_CUDNN] = {"cuDNN", "attention runs in mlc's own kernel, without tensor cores",
                         NULL}};
  CudaSurvey *survey = arena_alloc(arena, sizeof *survey);
  if (!survey_cuda(runtime, survey, arena)) {
    print_missing((Need){"CUDA back end", no_gpu, survey->libraries[0].failure.message});
    return;
  }
  for (int i = 0; i < SURVEYED_LIBRARIES; i++) {
    if (has_failed(&survey->libraries[i].failure))
      print_missing((Need){needs[i].name, needs[i].cost, survey->libraries[i].failure.message});
    else
      print_found(needs[i].name,
                  arena_printf(arena, "%s%s, %s", i ? "" : "for CUDA ",
                               survey->libraries[i].version, survey->libraries[i].path));
  }
  if (has_failed(&survey->gpu_failure))
    print_missing((Need){"GPU", "trainers need --device cpu", survey->gpu_failure.message});
  else if (survey->gpus)
    print_found("GPU", arena_printf(arena, "%d; the first is %s, sm_%d, with %.1f GiB free",
                                    survey->gpus, survey->gpu_name, survey->architecture,
                                    (double)survey->gpu_bytes / 0x1p30));
}

static void print_findings(const Runtime *runtime, Arena *arena) {
  static const char several_ranks[] = "trainers have only one rank on the CPU";
  static const Need launchers[] = {
      {"srun", "no jobs under Slurm", "a cluster's administrator installs it"},
      {"torchrun", "no jobs under torchrun", "run `pip install torch`"},
      {"ray", "no jobs under Ray Train", "run `pip install 'ray[train]'`"}};
  puts("To compile");
  print_found("runtime", runtime->folder);
  check_program((Need){"cc", "mlc cannot link a trainer, and a trainer cannot use the CPU",
                       "install a C compiler (on Debian, gcc)"},
                arena);
  puts("\nTo train on the CPU");
  print_found("cores", arena_printf(arena, "%d, with %.1f GiB free", host_cores(),
                                    (double)host_free_bytes() / 0x1p30));
  check_back_end(runtime, "cpu", "mlc_backend",
                 (Need){"CPU back end", "trainers need a GPU",
                        "it needs OpenMP (on Debian, libgomp1, which gcc brings)"},
                 arena);
  check_back_end(runtime, "mpi", "MPI_Init",
                 (Need){"Open MPI", several_ranks, "on Debian, it is in libopenmpi-dev"}, arena);
  check_program((Need){"mpirun", several_ranks, "install Open MPI (on Debian, openmpi-bin)"},
                arena);
  puts("\nTo train on GPUs");
  check_cuda(runtime, arena);
  puts("\nOther launchers (on one machine a trainer starts its own ranks)");
  for (int i = 0; i < COUNT_OF(launchers); i++)
    check_program(launchers[i], arena);
}

// A file that is there keeps its text until the new one is whole.
static bool write_cluster(const Cluster *cluster, const char *path, Arena *arena) {
  if (!path) {
    cluster_print_json(cluster, stdout);
    return true;
  }
  struct stat status;
  bool in_place = lstat(path, &status) == 0 && !S_ISREG(status.st_mode);
  const char *draft = in_place ? path : arena_printf(arena, "%s.%d", path, (int)getpid());
  FILE *out = fopen(draft, in_place ? "w" : "wx");
  if (out)
    cluster_print_json(cluster, out);
  if (out && fclose(out) == 0 && (in_place || rename(draft, path) == 0))
    return true;
  complain("cannot write %s: %s; the cluster follows on standard output", path, strerror(errno));
  if (out && !in_place)
    unlink(draft);
  cluster_print_json(cluster, stdout);
  return false;
}

int command_doctor(const CommandLine *line) {
  bool describes = line->measure || line->cluster;
  if (line->output && !describes)
    return complain("-o goes with --measure or --cluster"), STATUS_USAGE;
  if (line->device && !line->measure)
    return complain("--device goes with --measure"), STATUS_USAGE;
  Arena arena = {0};
  Runtime runtime;
  Cluster cluster = line->options.cluster;
  bool ok = find_runtime(&runtime, &arena) &&
            (!line->measure || measure_machine(&runtime, line, &cluster));
  if (ok && describes)
    ok = write_cluster(&cluster, line->output, &arena);
  else if (ok)
    print_findings(&runtime, &arena);
  arena_free(&arena);
  return ok ? STATUS_OK : STATUS_FAILED;
}
