/* $name, exported by Kernelmill for $targets. */
#ifndef ${name}_H_INCLUDED
#define ${name}_H_INCLUDED

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What the functions return. None of them aborts or prints. */
#ifndef ${NAME}_STATUSES_DEFINED
#define ${NAME}_STATUSES_DEFINED
enum {
#ifndef ${NAME}_OK
    ${NAME}_OK = 0,
#endif
    ${NAME}_BAD_SIZE = 1,     /* A size is negative or too large, or contradicts the program. */
    ${NAME}_BAD_INDEX = 2,    /* An index is out of range. The outputs then hold anything. */
    ${NAME}_NO_MEMORY = 3,    /* Memory or a thread could not be had. The handle still works. */
    ${NAME}_BAD_ARGUMENT = 4, /* A pointer is null or misaligned, or an option is out of range. */
    ${NAME}_BAD_DEVICE = 5,   /* There is no code for this hardware, or its driver failed. */
    ${NAME}_BAD_DATA = 6      /* The program fails on this data. The outputs then hold anything. */
};
#endif

/* A handle owns the threads, the weights and the scratch space. It makes one run at a time, and
 * any number of handles may run at once. */
typedef struct ${name}_t ${name}_t;

/* Makes a handle. $create_notes */
int ${name}_create(${name}_t **self, int $option);

/* Any macro that has the name of one of the next function's arguments is set aside for it. */
$hide_macros

/* Runs the program. Tensors are dense and row-major, and no output may overlap another buffer.
 *
$arguments
 *
 * $run_notes */
$run;

$restore_macros

/* Frees a handle, which may be null. */
void ${name}_destroy(${name}_t *self);

/* After a run that gave ${NAME}_BAD_INDEX or ${NAME}_BAD_DATA: what was wrong, and at which line or
 * node of the program, in UTF-8. After any other it is empty. The text is never freed. */
const char *${name}_last_fault(const ${name}_t *self);

/* A status in words. The text is never freed. */
const char *${name}_error(int status);

#ifdef __cplusplus
}
#endif

#endif
