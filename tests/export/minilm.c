/* Two threads run the same sentences on handles of their own, and must get the same bits. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "minilm.h"

enum { STEPS = 8, MOST_TOKENS = 3 * 49 };

static float results[2][STEPS][MOST_TOKENS * 384];

static void *use(void *outputs) {
    int64_t ids[MOST_TOKENS], mask[MOST_TOKENS], types[MOST_TOKENS];
    minilm_t *minilm;
    if (minilm_create(&minilm, 2)) abort();
    for (int i = 0; i < MOST_TOKENS; i++) ids[i] = 1000 + 7 * i, mask[i] = 1, types[i] = 0;
    for (int step = 0; step < STEPS; step++) {
        float *output = (float *)outputs + step * MOST_TOKENS * 384;
        if (minilm_run(minilm, ids, mask, types, output, step % 4, step * step)) abort();
    }
    minilm_destroy(minilm);
    return NULL;
}

int main(void) {
    pthread_t other;
    if (pthread_create(&other, NULL, use, results[1])) abort();
    use(results[0]);
    pthread_join(other, NULL);
    puts(memcmp(results[0], results[1], sizeof results[0]) || !results[0][7][0] ? "wrong" : "right");
    return 0;
}
