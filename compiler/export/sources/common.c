/* $name, exported by Kernelmill. Each plan below serves the sizes that pass its tests. */
#define _GNU_SOURCE
#include "$name.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#define KM_HIDDEN __attribute__((visibility("hidden")))
#define KM_MAYBE_UNUSED __attribute__((unused))
#define KM_TRY(call) \
    do { \
        const int km_status = (call); \
        if (km_status) return km_status; \
    } while (0)

/* The weights are in an object file of their own. They may lie over 2 GiB from this code, out of an
 * instruction's reach, so `volatile` makes the compiler read their whole address from a pointer. */
#define KM_WEIGHTS(symbol) \
    extern const unsigned char symbol[] KM_HIDDEN; \
    static const unsigned char *volatile km_weights = symbol

enum { KM_OTHER_SIZES = -1, KM_BUFFERS = $buffers, KM_MOST_ARGUMENTS = $most_arguments };

/* The buffers are the program's inputs, its outputs, what is made once from its weights, and then
 * the scratch space. */
typedef struct {
    uint64_t address[KM_BUFFERS];
    int64_t bytes[KM_BUFFERS];
    /* The bytes that the handle has allocated there, or 0 where the memory is not its own. */
    int64_t owned[KM_BUFFERS];
} km_buffers;

/* What a value of the status word means. */
typedef struct {
    int status;
    const char *text;
} km_fault;

typedef struct {
    /* These are the running plan's faults. The status word 1 means the first. */
    const km_fault *possible;
    const char *found;
} km_faults;

static int km_report(km_faults *faults, int32_t word) {
    if (!word) return ${NAME}_OK;
    faults->found = faults->possible[word - 1].text;
    return faults->possible[word - 1].status;
}

typedef int km_plan(${name}_t *self, const int64_t *sizes);

/* Sizes are worked out in 128 bits. A result that could overflow those sets a flag instead. */
__extension__ typedef __int128 km_wide;

KM_MAYBE_UNUSED static km_wide km_bit_length(km_wide x, int *overflow) {
    const km_wide magnitude = x < 0 ? -x : x;
    const uint64_t high = (uint64_t)(magnitude >> 64), low = (uint64_t)magnitude;
    (void)overflow;
    return high ? 128 - __builtin_clzll(high) : low ? 64 - __builtin_clzll(low) : 0;
}

KM_MAYBE_UNUSED static km_wide km_mul(km_wide x, km_wide y, int *overflow) {
    if (km_bit_length(x, overflow) + km_bit_length(y, overflow) <= 112) return x * y;
    return *overflow = 1;
}

KM_MAYBE_UNUSED static km_wide km_power_of_two(km_wide x, int *overflow) {
    if (0 <= x && x <= 112) return (km_wide)1 << x;
    return *overflow = 1;
}

KM_MAYBE_UNUSED static km_wide km_floordiv(km_wide x, km_wide y, int *overflow) {
    if (y == 0) return *overflow = 1;
    if (x >= 0 && y > 0 && (x | y) <= INT64_MAX) return (int64_t)x / (int64_t)y;
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

KM_MAYBE_UNUSED static km_wide km_mod(km_wide x, km_wide y, int *overflow) {
    return x - km_floordiv(x, y, overflow) * y;
}

KM_MAYBE_UNUSED static km_wide km_min(km_wide x, km_wide y, int *overflow) {
    (void)overflow;
    return x < y ? x : y;
}

KM_MAYBE_UNUSED static km_wide km_max(km_wide x, km_wide y, int *overflow) {
    (void)overflow;
    return x > y ? x : y;
}

static int km_allocate(${name}_t *self, int64_t bytes, uint64_t *address);
static void km_free(${name}_t *self, uint64_t address);
static void km_destroy(${name}_t *self);

/* The library calls none of its own public functions, as the dynamic linker could bind such a call
 * to another library of the same name. */
void ${name}_destroy(${name}_t *self) {
    if (self) km_destroy(self);
}

/* Makes buffer `i` the handle's own, and at least this large. */
static int km_reserve(${name}_t *self, km_buffers *buffers, int i, int64_t bytes) {
    if (bytes <= buffers->owned[i]) return ${NAME}_OK;
    if (buffers->owned[i]) km_free(self, buffers->address[i]);
    buffers->owned[i] = 0;
    KM_TRY(km_allocate(self, bytes, &buffers->address[i]));
    buffers->owned[i] = bytes;
    return ${NAME}_OK;
}

static void km_free_all(${name}_t *self, km_buffers *buffers) {
    for (int i = 0; i < KM_BUFFERS; i++) {
        if (buffers->owned[i]) km_free(self, buffers->address[i]);
    }
}

/* Notes the buffers' sizes, checks the first `given` addresses, and finds room for the rest. */
static int km_prepare(${name}_t *self, km_buffers *buffers, const int64_t *bytes, int given,
                      int count, uint64_t alignment) {
    for (int i = 0; i < count; i++) {
        buffers->bytes[i] = bytes[i];
        if (i >= given) {
            KM_TRY(km_reserve(self, buffers, i, bytes[i]));
        } else if (bytes[i] && (!buffers->address[i] || buffers->address[i] % alignment)) {
            return ${NAME}_BAD_ARGUMENT;
        }
    }
    return ${NAME}_OK;
}

static int km_run_plans(${name}_t *self, km_plan *const *plans, const int64_t *sizes) {
    for (; *plans; plans++) {
        const int status = (*plans)(self, sizes);
        if (status != KM_OTHER_SIZES) return status;
    }
    return ${NAME}_BAD_SIZE;
}

const char *${name}_error(int status) {
    switch (status) {
    case ${NAME}_OK: return "no error";
    case ${NAME}_BAD_SIZE: return "a size is negative or too large, or contradicts the program";
    case ${NAME}_BAD_INDEX: return "an index is out of range for its axis";
    case ${NAME}_NO_MEMORY: return "out of memory";
    case ${NAME}_BAD_ARGUMENT: return "a pointer is null or misaligned, or an option is invalid";
    case ${NAME}_BAD_DEVICE: return "there is no code for this hardware, or its driver failed";
    case ${NAME}_BAD_DATA: return "the program fails on this data";
    default: return "unknown status";
    }
}
