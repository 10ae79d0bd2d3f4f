// This file alone is compiled for any processor of the architecture, so it must include nothing
// that shares inline functions with the others.

#if defined(KERNELS_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(KERNELS_NEON)
#include <sys/auxv.h>
#elif defined(KERNELS_AVX2) || defined(KERNELS_AVXVNNI) || defined(KERNELS_AVX512)
#include <cpuid.h>
#endif

#include "exported.h"

// Tells whether this processor and its operating system can run the rest of the library.
EXPORTED bool localspec_can_run() {
#if defined(KERNELS_NEON) && defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 &&
           present;
#elif defined(KERNELS_NEON)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(KERNELS_AVX2) || defined(KERNELS_AVXVNNI) || defined(KERNELS_AVX512)
    unsigned registers[4] = {};
    __get_cpuid(1, registers, registers + 1, registers + 2, registers + 3);
    bool present = (registers[2] & bit_F16C) && __builtin_cpu_supports("avx2") &&
                   __builtin_cpu_supports("fma");
#if defined(KERNELS_AVX512)
    present = present && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#elif defined(KERNELS_AVXVNNI)
    constexpr unsigned kAvxVnni = 1 << 4;
    present = present &&
              __get_cpuid_count(7, 1, registers, registers + 1, registers + 2, registers + 3) &&
              (registers[0] & kAvxVnni);
#endif
    return present;
#else
    return true;
#endif
}
