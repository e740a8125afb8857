// The file that --cluster reads.
#include "cli/cluster_file.h"
#include "tests/fuzz/support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Cluster cluster = {0};
  if (!cluster_read(scratch_file("cluster.json", data, size), &cluster))
    return 0;
  for (int i = 0; i < cluster_field_count; i++) {
    bool in_range =
        cluster_set(&cluster, &cluster_fields[i], cluster_get(&cluster, &cluster_fields[i]));
    assert(in_range);
  }
  return 0;
}
