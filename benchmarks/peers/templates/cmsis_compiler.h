/* Stands in for the header of CMSIS-Core, which CMSIS-DSP's source distribution lacks.
   It has only what the benchmark's kernels use. */
#pragma once
#include <stdint.h>

#define __STATIC_INLINE static inline
#define __STATIC_FORCEINLINE static inline __attribute__((always_inline))
#define __ALIGNED(bytes) __attribute__((aligned(bytes)))
#define __CLZ(value) ((value) ? __builtin_clz(value) : 32)

#ifdef __ARM_FEATURE_DSP
#include <arm_acle.h>
#define __SSAT __ssat
#define __QADD16 __qadd16
#define __QSUB16 __qsub16
#define __SMLAD __smlad
#define __SMLALD __smlald
/* ACLE has no intrinsic for this instruction. */
#define __PKHBT(low, high, shift) __extension__({ \
    uint32_t packed; \
    __asm__("pkhbt %0, %1, %2, lsl %3" : "=r"(packed) : "r"(low), "r"(high), "I"(shift)); \
    packed; \
})
#else
/* CMSIS-DSP has plain C for the rest. */
__STATIC_FORCEINLINE int32_t __SSAT(int32_t value, uint32_t bits) {
    const int32_t top = (int32_t)((1u << (bits - 1)) - 1);
    return value > top ? top : value < -top - 1 ? -top - 1 : value;
}
#endif
