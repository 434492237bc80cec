
#include <pthread.h>
#include <sched.h>

enum { KM_MOST_THREADS = 1024, KM_STACK_BYTES = 8 << 20 };

typedef void km_kernel(const int64_t *arguments, int64_t first_task, int64_t end_task);

/* The leader shares out a launch's tasks and works on them. A helper joins in until it has looked
 * `patience` times in a row and found no work. */
KM_HIDDEN void ${name}_km_lead(int64_t *team, km_kernel *kernel, const int64_t *arguments,
                               int64_t first, int64_t end, int64_t seats, int64_t grain,
                               void *watch);
KM_HIDDEN void ${name}_km_help(int64_t *team, int64_t seat, int64_t patience);

typedef struct {
    ${name}_t *owner;
    pthread_t thread;
    int seat;
} km_helper;

struct ${name}_t {
    km_buffers buffers;
    km_faults faults;
    km_plan *const *plans;
    int64_t *team;
    km_helper *helpers;
    int threads;
    /* The lock guards the last three fields. `wakeups` counts signals not yet acted on. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int asleep, wakeups, closing;
};

static int km_choose_plans(${name}_t *self);

static void *km_serve(void *argument) {
    const km_helper *helper = argument;
    ${name}_t *self = helper->owner;
    pthread_mutex_lock(&self->lock);
    while (!self->closing) {
        pthread_mutex_unlock(&self->lock);
        ${name}_km_help(self->team, helper->seat, $patience);
        pthread_mutex_lock(&self->lock);
        self->asleep++;
        while (!self->wakeups && !self->closing) pthread_cond_wait(&self->wake, &self->lock);
        self->asleep--;
        if (self->wakeups) self->wakeups--;
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static void km_wake(${name}_t *self, int64_t helpers) {
    pthread_mutex_lock(&self->lock);
    while (self->wakeups < self->asleep &&
           self->threads - 1 - self->asleep + self->wakeups < helpers) {
        self->wakeups++;
        pthread_cond_signal(&self->wake);
    }
    pthread_mutex_unlock(&self->lock);
}

static int km_allocate(${name}_t *self, int64_t bytes, uint64_t *address) {
    (void)self;
    *address = (uintptr_t)aligned_alloc(64, (size_t)(bytes + 63) / 64 * 64);
    return *address ? ${NAME}_OK : ${NAME}_NO_MEMORY;
}

static void km_free(${name}_t *self, uint64_t address) {
    (void)self;
    free((void *)(uintptr_t)address);
}

/* Finds room for the scratch buffers, and clears the status word if `status` is a buffer. */
static int km_begin(${name}_t *self, const int64_t *bytes, int given, int count, int status) {
    KM_TRY(km_prepare(self, &self->buffers, bytes, given, count, 1));
    if (status < 0) return ${NAME}_OK;
    memset((void *)(uintptr_t)self->buffers.address[status], 0, (size_t)bytes[status]);
    return ${NAME}_OK;
}

static int km_end(${name}_t *self, int status) {
    if (status < 0) return ${NAME}_OK;
    return km_report(&self->faults, *(int32_t *)(uintptr_t)self->buffers.address[status]);
}

/* Reads what decides a loop or a branch. After a fault that could be anything, so the run ends. */
KM_MAYBE_UNUSED static int km_read_flag(${name}_t *self, int buffer, int status, int *flag) {
    *flag = *(const unsigned char *)(uintptr_t)self->buffers.address[buffer];
    return km_end(self, status);
}

/* `values` are the numbers of the `buffers` that the kernel takes, and then its scalars. */
KM_MAYBE_UNUSED static int km_launch(${name}_t *self, km_kernel *kernel, int64_t tasks,
                                     int64_t cost, int buffers, int count, const int64_t *values) {
    int64_t arguments[2 * KM_MOST_ARGUMENTS];
    for (int i = 0; i < count; i++) {
        arguments[i] = i < buffers ? (int64_t)self->buffers.address[values[i]] : values[i];
        if (i < buffers) arguments[count + i] = self->buffers.bytes[values[i]];
    }
    const km_wide worthwhile = (km_wide)tasks * cost / $thread_work;
    int64_t seats = tasks < self->threads ? tasks : self->threads;
    if (worthwhile < seats) seats = (int64_t)worthwhile;
    if (seats < 2) {
        kernel(arguments, 0, tasks);
    } else {
        const int64_t grain = tasks / (seats * $claims);
        km_wake(self, seats - 1);
        ${name}_km_lead(self->team, kernel, arguments, 0, tasks, seats, grain ? grain : 1, NULL);
    }
    return ${NAME}_OK;
}

static int km_start_threads(${name}_t *self, int threads) {
    pthread_attr_t attributes;
    self->team = calloc((size_t)($team_words + $seat_words * threads), sizeof(int64_t));
    self->helpers = calloc((size_t)threads, sizeof(km_helper));
    if (!self->team || !self->helpers || pthread_attr_init(&attributes)) return ${NAME}_NO_MEMORY;
    pthread_attr_setstacksize(&attributes, KM_STACK_BYTES);
    for (; self->threads < threads; self->threads++) {
        km_helper *helper = &self->helpers[self->threads];
        helper->owner = self;
        helper->seat = self->threads;
        if (pthread_create(&helper->thread, &attributes, km_serve, helper)) break;
    }
    pthread_attr_destroy(&attributes);
    return self->threads == threads ? ${NAME}_OK : ${NAME}_NO_MEMORY;
}

int ${name}_create(${name}_t **made, int threads) {
    cpu_set_t cores;
    if (!made) return ${NAME}_BAD_ARGUMENT;
    *made = NULL;
    if (threads < 0 || threads > KM_MOST_THREADS) return ${NAME}_BAD_ARGUMENT;
    if (!threads) threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    ${name}_t *self = calloc(1, sizeof *self);
    if (!self) return ${NAME}_NO_MEMORY;
    self->threads = 1;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->wake, NULL);
    int status = km_start_threads(self, threads);
    if (!status) status = km_choose_plans(self);
    if (status) km_destroy(self);
    else *made = self;
    return status;
}

static void km_destroy(${name}_t *self) {
    pthread_mutex_lock(&self->lock);
    self->closing = 1;
    pthread_cond_broadcast(&self->wake);
    pthread_mutex_unlock(&self->lock);
    for (int seat = 1; seat < self->threads; seat++) pthread_join(self->helpers[seat].thread, NULL);
    pthread_cond_destroy(&self->wake);
    pthread_mutex_destroy(&self->lock);
    free(self->helpers);
    free(self->team);
    km_free_all(self, &self->buffers);
    free(self);
}

/* The highest x86-64 level that this processor has, of those that there is code for; else 0. */
static int km_level(void) {
    __builtin_cpu_init();
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
          __builtin_cpu_supports("bmi2")))
        return 0;
#ifndef ${NAME}_NO_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return 4;
#endif
    return 3;
}

/* Where kernels can read bytes that are embedded in the library. */
KM_MAYBE_UNUSED static int km_resident(${name}_t *self, const unsigned char *bytes, int64_t size,
                                       uint64_t *address) {
    (void)self, (void)size;
    *address = (uintptr_t)bytes;
    return ${NAME}_OK;
}

/* On the CPU, no work is left running once a handle is made. */
static int km_settle(${name}_t *self) {
    (void)self;
    return ${NAME}_OK;
}
