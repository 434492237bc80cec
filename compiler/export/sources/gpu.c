
#include <dlfcn.h>

enum { KM_KERNELS = $kernels, KM_OUT_OF_MEMORY = 2, KM_MAJOR = 75, KM_MINOR = 76 };
enum { KM_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 };

/* The CUDA driver's functions. It is loaded at run time, so that building needs no toolkit. */
#define KM_DRIVER(each) \
    each(cuInit, unsigned) \
    each(cuDeviceGet, int *, int) \
    each(cuDeviceGetAttribute, int *, int, int) \
    each(cuDevicePrimaryCtxRetain, void **, int) \
    each(cuDevicePrimaryCtxRelease_v2, int) \
    each(cuCtxGetCurrent, void **) \
    each(cuCtxGetDevice, int *) \
    each(cuCtxPushCurrent_v2, void *) \
    each(cuCtxPopCurrent_v2, void **) \
    each(cuCtxSynchronize, void) \
    each(cuModuleLoadData, void **, const void *) \
    each(cuModuleGetFunction, void **, void *, const char *) \
    each(cuFuncSetAttribute, void *, int, int) \
    each(cuModuleUnload, void *) \
    each(cuMemAlloc_v2, uint64_t *, size_t) \
    each(cuMemFree_v2, uint64_t) \
    each(cuMemcpyHtoD_v2, uint64_t, const void *, size_t) \
    each(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *) \
    each(cuMemsetD32Async, uint64_t, unsigned, size_t, void *) \
    each(cuStreamSynchronize, void *) \
    each(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
         unsigned, void *, void **, void **)
#define KM_DECLARE(function, ...) int (*function)(__VA_ARGS__);
#define KM_CUDA(function, ...) KM_TRY(km_status_of(self->function(__VA_ARGS__)))

struct ${name}_t {
    km_buffers buffers;
    km_faults faults;
    km_plan *const *plans;
    void *driver, *context, *module, *stream, *kernels[KM_KERNELS];
    int device, capability, is_retained;
    uint64_t weights;
    KM_DRIVER(KM_DECLARE)
};

static int km_choose_plans(${name}_t *self);

static int km_status_of(int result) {
    return !result ? ${NAME}_OK : result == KM_OUT_OF_MEMORY ? ${NAME}_NO_MEMORY : ${NAME}_BAD_DEVICE;
}

static int km_allocate(${name}_t *self, int64_t bytes, uint64_t *address) {
    return km_status_of(self->cuMemAlloc_v2(address, (size_t)bytes));
}

/* Queued work may still be using the memory, so this waits for that first. */
static void km_free(${name}_t *self, uint64_t address) {
    self->cuCtxSynchronize();
    self->cuMemFree_v2(address);
}

/* Finds room for the scratch buffers, and clears the status word if `status` is a buffer. */
static int km_begin(${name}_t *self, const int64_t *bytes, int given, int count, int status) {
    KM_TRY(km_prepare(self, &self->buffers, bytes, given, count, $alignment));
    if (status >= 0) KM_CUDA(cuMemsetD32Async, self->buffers.address[status], 0, 1, self->stream);
    return ${NAME}_OK;
}

static int km_end(${name}_t *self, int status) {
    int32_t word = 0;
    if (status < 0) return ${NAME}_OK;
    KM_CUDA(cuMemcpyDtoHAsync_v2, &word, self->buffers.address[status], sizeof word, self->stream);
    KM_CUDA(cuStreamSynchronize, self->stream);
    return km_report(&self->faults, word);
}

/* Reads what decides a loop or a branch. After a fault that could be anything, so the run ends. */
KM_MAYBE_UNUSED static int km_read_flag(${name}_t *self, int buffer, int status, int *flag) {
    unsigned char byte = 0;
    KM_CUDA(cuMemcpyDtoHAsync_v2, &byte, self->buffers.address[buffer], sizeof byte, self->stream);
    KM_CUDA(cuStreamSynchronize, self->stream);
    *flag = byte;
    return km_end(self, status);
}

/* `values` are the numbers of the `buffers` that the kernel takes, and then its scalars. Both ends
 * are little-endian, so the driver finds a narrow scalar at the start of its 64 bits. */
KM_MAYBE_UNUSED static int km_launch(${name}_t *self, int kernel, const int64_t *geometry,
                                     int buffers, int count, const int64_t *values) {
    uint64_t arguments[KM_MOST_ARGUMENTS];
    void *pointers[KM_MOST_ARGUMENTS];
    unsigned sizes[7];
    for (int i = 0; i < count; i++) {
        arguments[i] = i < buffers ? self->buffers.address[values[i]] : (uint64_t)values[i];
        pointers[i] = &arguments[i];
    }
    for (int i = 0; i < 7; i++) sizes[i] = (unsigned)geometry[i];
    if (sizes[6]) {
        KM_CUDA(cuFuncSetAttribute, self->kernels[kernel], KM_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                (int)sizes[6]);
    }
    KM_CUDA(cuLaunchKernel, self->kernels[kernel], sizes[0], sizes[1], sizes[2], sizes[3], sizes[4],
            sizes[5], sizes[6], self->stream, pointers, NULL);
    return ${NAME}_OK;
}

/* `image` is a cubin, or PTX for the driver to compile. */
static int km_load(${name}_t *self, const void *image, const char *const *entries) {
    KM_CUDA(cuModuleLoadData, &self->module, image);
    for (int i = 0; entries[i]; i++) {
        KM_CUDA(cuModuleGetFunction, &self->kernels[i], self->module, entries[i]);
    }
    return ${NAME}_OK;
}

/* Where kernels can read bytes that are embedded in the library. */
KM_MAYBE_UNUSED static int km_resident(${name}_t *self, const unsigned char *bytes, int64_t size,
                                       uint64_t *address) {
    KM_CUDA(cuMemAlloc_v2, &self->weights, (size_t)size + 1);
    KM_CUDA(cuMemcpyHtoD_v2, self->weights, bytes, (size_t)size);
    *address = self->weights;
    return ${NAME}_OK;
}

/* Waits for the work of making a handle, which its users' streams would not wait for. */
static int km_settle(${name}_t *self) { return km_status_of(self->cuCtxSynchronize()); }

static int km_open(${name}_t *self, int ordinal) {
    int major, minor;
    if (!(self->driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE))) return ${NAME}_BAD_DEVICE;
#define KM_FIND(function, ...) \
    { \
        void *found = dlsym(self->driver, #function); \
        if (!found) return ${NAME}_BAD_DEVICE; \
        memcpy(&self->function, &found, sizeof found); \
    }
    KM_DRIVER(KM_FIND)
    KM_CUDA(cuInit, 0);
    KM_CUDA(cuCtxGetCurrent, &self->context);
    if (self->context) {
        KM_CUDA(cuCtxGetDevice, &self->device);
    } else {
        if (self->cuDeviceGet(&self->device, ordinal)) return ${NAME}_BAD_ARGUMENT;
        KM_CUDA(cuDevicePrimaryCtxRetain, &self->context, self->device);
        self->is_retained = 1;
    }
    KM_CUDA(cuDeviceGetAttribute, &major, KM_MAJOR, self->device);
    KM_CUDA(cuDeviceGetAttribute, &minor, KM_MINOR, self->device);
    self->capability = 10 * major + minor;
    return ${NAME}_OK;
}

static int km_enter(${name}_t *self) { return km_status_of(self->cuCtxPushCurrent_v2(self->context)); }

static int km_leave(${name}_t *self, int status) {
    void *context;
    self->cuCtxPopCurrent_v2(&context);
    return status;
}

int ${name}_create(${name}_t **made, int device) {
    if (!made) return ${NAME}_BAD_ARGUMENT;
    *made = NULL;
    ${name}_t *self = calloc(1, sizeof *self);
    if (!self) return ${NAME}_NO_MEMORY;
    int status = km_open(self, device);
    if (!status && !(status = km_enter(self))) status = km_leave(self, km_choose_plans(self));
    if (status) km_destroy(self);
    else *made = self;
    return status;
}

static void km_destroy(${name}_t *self) {
    if (self->context && !km_enter(self)) {
        self->cuCtxSynchronize();
        km_free_all(self, &self->buffers);
        if (self->weights) self->cuMemFree_v2(self->weights);
        if (self->module) self->cuModuleUnload(self->module);
        km_leave(self, ${NAME}_OK);
    }
    if (self->is_retained) self->cuDevicePrimaryCtxRelease_v2(self->device);
    if (self->driver) dlclose(self->driver);
    free(self);
}
