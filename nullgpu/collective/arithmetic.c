/* Reductions over every element type. The 16-bit ones are widened to float, and rounded once. */
#include "nccl.h"

size_t bytes_of(int type, size_t count) { return count * (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2}[type]; }

static float from_bf16(uint16_t bits) { return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value; }

static uint16_t to_bf16(float value) {
    uint32_t bits = (union { float value; uint32_t bits; }){value}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define REDUCE(Stored, Wide, load, store) \
    for (size_t i = 0; i < count; i++) { \
        Wide a = load(((const Stored *)inputs[0])[i]); \
        for (int rank = 1; rank < ranks; rank++) { \
            Wide b = load(((const Stored *)inputs[rank])[i]); \
            a = reduction == PRODUCT ? a * b : reduction == MAXIMUM ? (a > b ? a : b) \
              : reduction == MINIMUM ? (a < b ? a : b) : a + b; \
        } \
        ((Stored *)output)[i] = store(reduction == AVERAGE ? a / ranks : a); \
    } \
    break

void reduce(char *output, const char *const *inputs, int ranks, size_t count, int type, int reduction) {
    switch (type) {
    case I8: REDUCE(int8_t, int8_t, , );
    case U8: REDUCE(uint8_t, uint8_t, , );
    case I32: REDUCE(int32_t, int32_t, , );
    case U32: REDUCE(uint32_t, uint32_t, , );
    case I64: REDUCE(int64_t, int64_t, , );
    case U64: REDUCE(uint64_t, uint64_t, , );
    case F16: REDUCE(_Float16, float, , );
    case F32: REDUCE(float, float, , );
    case F64: REDUCE(double, double, , );
    case BF16: REDUCE(uint16_t, float, from_bf16, to_bf16);
    }
}
