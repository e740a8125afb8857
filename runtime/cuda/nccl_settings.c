// Chooses NCCL's settings, where neither the environment nor NCCL's own files have.
#include "runtime/cuda/device.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// From 2.26 on, NCCL can start a GPU's operations in the order of the calls, whatever their streams
// and communicators. Without that, two at once may deadlock.
enum { FIRST_WITH_CONF_FILE = 22300, FIRST_TO_ORDER_LAUNCHES = 22600 };

static bool variable_is(const char *name, const char *value) {
  const char *setting = getenv(name);
  return setting && strcmp(setting, value) == 0;
}

bool ranks_share_gpus(void) {
  return variable_is("MLC_SHARE_GPUS", "1");
}

// A line is NAME=VALUE, with nothing trimmed, and the first for a name counts.
static void take_from_file(const char *name, const char *path) {
  FILE *file = fopen(path, "re");
  if (!file)
    return;
  char *line = NULL;
  size_t room = 0, length = strlen(name);
  while (getline(&line, &room, file) > 0) {
    line[strcspn(line, "\n")] = '\0';
    if (strncmp(line, name, length) == 0 && line[length] == '=')
      setenv(name, line + length + 1, false);
  }
  free(line);
  fclose(file);
}

// NCCL reads its files later, and only for what the environment lacks. So a default of ours would
// override them, unless they are read first, and in NCCL's order.
static void set_default(int version, const char *name, const char *value) {
  const char *named = version >= FIRST_WITH_CONF_FILE ? getenv("NCCL_CONF_FILE") : NULL;
  const struct passwd *user = getpwuid(getuid());
  if (named && *named) {
    take_from_file(name, named);
  } else if (user) {
    char *path = allocate_text("%s/.nccl.conf", user->pw_dir);
    take_from_file(name, path);
    free(path);
  }
  take_from_file(name, "/etc/nccl.conf");
  setenv(name, value, false);
}

// NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they
// meet over the loopback interface.
static void pose_as_own_host(int version, int rank) {
  char host[32];
  snprintf(host, sizeof host, "mlc-rank-%d", rank);
  setenv("NCCL_HOSTID", host, true);
  set_default(version, "NCCL_NET", "Socket");
  set_default(version, "NCCL_SOCKET_IFNAME", "lo");
  set_default(version, "NCCL_MNNVL_ENABLE", "0"); // or NVLink would join those hosts again
}

// A switch that sums does so in no fixed order.
static void keep_sums_from_switch(int version, int rank) {
  set_default(version, "NCCL_NVLS_ENABLE", "0");
  if (rank == 0 && !variable_is("NCCL_NVLS_ENABLE", "0"))
    fputs("warning: the environment or nccl.conf lets an NVSwitch do sums, so --deterministic may "
          "not repeat its bits; set NCCL_NVLS_ENABLE=0\n",
          stderr);
}

void nccl_choose_settings(Device *device, int version) {
  if (version >= FIRST_TO_ORDER_LAUNCHES) {
    set_default(version, "NCCL_LAUNCH_ORDER_IMPLICIT", "1");
    device->buckets_have_stream = variable_is("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  }
  // A capture would register the whole arena with the network, and might then sum in another order.
  set_default(version, "NCCL_GRAPH_REGISTER", "0");
  if (device->setup.deterministic)
    keep_sums_from_switch(version, device->setup.world->rank);
  if (ranks_share_gpus())
    pose_as_own_host(version, device->setup.world->rank);
}
