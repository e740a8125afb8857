// Fits a cluster's fields to measured step times, by coordinate descent. A step's predicted time is
// monotonic in its own field, and depends little on the other steps' fields. So bisecting for one
// field after another converges.
#include <math.h>

#include "cli/doctor/doctor.h"
#include "cost/estimate.h"

enum { ROUNDS = 16, BISECTIONS = 20 };

// Where other costs seem to explain a whole step, its own field still adds this share to them.
static const double min_share = 0.05;
static const double smallest_value = 1e-9;

static double predict_with(const Timed *step, Cluster cluster, double value) {
  cluster_set(&cluster, step->field, value);
  step->module->options.cluster = cluster;
  return predict_step(step->module).step_seconds;
}

static double solve_field(const Timed *step, const Cluster *cluster) {
  double low = fmax(step->field->minimum, smallest_value), high = step->field->maximum;
  double at_low = predict_with(step, *cluster, low), at_high = predict_with(step, *cluster, high);
  double wanted = fmax(step->seconds, fmin(at_low, at_high) * (1 + min_share));
  for (int i = 0; i < BISECTIONS; i++) {
    double middle = sqrt(low * high);
    *((predict_with(step, *cluster, middle) > wanted) == (at_high > at_low) ? &high : &low) =
        middle;
  }
  return sqrt(low * high);
}

void solve_cluster(const Timed *steps, int count, Cluster *cluster) {
  for (int round = 0; round < ROUNDS; round++)
    for (int i = 0; i < count; i++)
      cluster_set(cluster, steps[i].field, solve_field(&steps[i], cluster));
}
