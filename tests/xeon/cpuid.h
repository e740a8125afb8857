// Stands in for the compiler's header, and for Linux: the processor has all that the tiles use, and
// lends AMX to a process that asks.
#ifndef MLC_TESTS_XEON_CPUID_H
#define MLC_TESTS_XEON_CPUID_H

#include <unistd.h>

#define __builtin_cpu_supports(feature) 1
#define syscall xeon_syscall

int __get_cpuid_count(unsigned leaf, unsigned subleaf, unsigned *eax, unsigned *ebx, unsigned *ecx,
                      unsigned *edx);
long xeon_syscall(long number, int request, int feature);

#endif
