/* Two threads, each with its own handles of two libraries, on sizes that grow and shrink. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "softmax.h"
#include "stencil.h"

static void *use(void *faults) {
    softmax_t *softmax;
    stencil_t *stencil;
    int *count = faults;
    if (softmax_create(&softmax, 3) || stencil_create(&stencil, 0)) abort();
    for (int step = 0; step < 24; step++) {
        const int64_t rows = step % 2 ? step * 40 : step / 2, size = rows * 512;
        const int64_t inner = rows > 2 ? (rows - 2) * 510 : 0;
        const float scale = 0;
        float *x = malloc(sizeof(float) * size), *y = malloc(sizeof(float) * size);
        float *z = malloc(sizeof(float) * inner);
        for (int64_t i = 0; i < size; i++) x[i] = (float)(i / 512 * (i / 512));
        *count += softmax_run(softmax, x, &scale, y, rows) != SOFTMAX_OK;
        *count += stencil_run(stencil, x, z, rows, 512) != STENCIL_OK;
        for (int64_t i = 0; i < size; i++) *count += y[i] != 1.0f / 512;
        for (int64_t i = 0; i < inner; i++) *count += z[i] != 2;
        free(x), free(y), free(z);
    }
    softmax_destroy(softmax);
    stencil_destroy(stencil);
    return NULL;
}

int main(void) {
    pthread_t other;
    int faults[2] = {0, 0};
    if (pthread_create(&other, NULL, use, &faults[1])) abort();
    use(&faults[0]);
    pthread_join(other, NULL);
    puts(faults[0] + faults[1] ? "wrong" : "right");
    return 0;
}
