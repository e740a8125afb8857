// The constants of the presets that are fitted to published runs. `tools/validate-cost --refit`
// rewrites their values, and docs/cost-model.md says what they mean.
#ifndef MLC_IR_CLUSTER_FIT_H
#define MLC_IR_CLUSTER_FIT_H

#define FITTED_AMPERE_SHARE 0.924
#define FITTED_HOPPER_SHARE 0.783
#define FITTED_MEMORY_SHARE 0.823
#define FITTED_LINK_SHARE 0.852
#define FITTED_PRODUCT_RAMP 125
#define FITTED_ATTENTION_EFFICIENCY 0.869
#define FITTED_OVERLAP_COST 0.342

#endif
