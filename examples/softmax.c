/* Calls an exported softmax on several sizes. docs/export.md says how to build it. */
#include <stdio.h>

#include "softmax.h"

enum { ROWS = 100 };

int main(void) {
    static float x[ROWS][512], y[ROWS][512];
    const float scale = 0.5f;
    softmax_t *softmax;

    int status = softmax_create(&softmax, 0); /* 0 threads: all cores. */
    for (int64_t rows = 1; rows <= ROWS && !status; rows *= 10) {
        status = softmax_run(softmax, &x[0][0], &scale, &y[0][0], rows);
        if (!status) printf("%3d rows: %g\n", (int)rows, y[rows - 1][511]);
    }
    softmax_destroy(softmax);
    if (status) fprintf(stderr, "softmax: %s\n", softmax_error(status));
    return status;
}
