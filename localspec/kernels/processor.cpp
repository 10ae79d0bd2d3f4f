// This file alone is compiled for any processor of the architecture, so it must include nothing
// that shares inline functions with the others.

#if defined(KERNELS_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(KERNELS_NEON)
#include <sys/auxv.h>
#elif defined(KERNELS_AVX2) || defined(KERNELS_AVXVNNI) || defined(KERNELS_AVX512)
#include <cpuid.h>
enum Register : char { kEax, kEbx, kEcx };
enum SavedRegisters : unsigned char { kYmm = 0x06, kZmm = 0xe0 };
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
    // __builtin_cpu_supports needs a start-up routine, which not every compiler's library runs.
    const auto has = [](unsigned leaf, unsigned subleaf, Register where, unsigned bits) {
        unsigned found[4] = {};
        __get_cpuid_count(leaf, subleaf, found, found + 1, found + 2, found + 3);
        return (found[where] & bits) == bits;
    };
    if (!has(1, 0, kEcx, bit_OSXSAVE | bit_FMA | bit_F16C)) return false;
    unsigned saved = 0;  // The system saves these registers for each thread.
    asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    bool present = (saved & kYmm) == kYmm && has(7, 0, kEbx, bit_AVX2);
#if defined(KERNELS_AVX512)
    present = present && (saved & kZmm) == kZmm && has(7, 0, kEcx, bit_AVX512VNNI) &&
              has(7, 0, kEbx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
#elif defined(KERNELS_AVXVNNI)
    present = present && has(7, 1, kEax, bit_AVXVNNI);
#endif
    return present;
#else
    return true;
#endif
}
