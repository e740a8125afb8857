// Which instructions the processor has for matmuls.
#ifndef MLC_RUNTIME_CPU_INSTRUCTIONS_H
#define MLC_RUNTIME_CPU_INSTRUCTIONS_H

// In rising order: a processor that has one set has those before it.
typedef enum {
  INSTRUCTIONS_PORTABLE,
  INSTRUCTIONS_AVX2,
  INSTRUCTIONS_AVX512,
  INSTRUCTIONS_AVX512_BF16,
  INSTRUCTIONS_AMX
} Instructions;

Instructions best_instructions(void);
// The processor's family, model and stepping; 0 off x86.
unsigned processor_signature(void);

#endif
