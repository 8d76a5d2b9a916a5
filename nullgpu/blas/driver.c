/* The way to the stand-in driver, the life of a handle, and the counters. */
#include "blas.h"

#include <dlfcn.h>

Counters counters;

static void *driver;
static _Thread_local bool is_caller;

#define DRIVER(cuda, hip, ...) ((int (*)(__VA_ARGS__))dlsym(driver, EITHER(#cuda, #hip)))

/* Names the copy of the driver to work on. Otherwise it is the one that was loaded under the vendor's name. */
API bool nullblas_attach(const char *path) { return (driver = dlopen(path, RTLD_NOW | RTLD_NOLOAD)); }

__attribute__((constructor)) static void attach_by_name(void) {
    nullblas_attach(EITHER("libcuda.so.1", "libamdhip64.so.7"));
}

API uint64_t nullblas_counter(const char *name) {
#define X(counter) if (!strcmp(name, #counter)) return counters.counter;
    COUNTERS(X)
#undef X
    return UINT64_MAX;
}

int misuse(int status) { return counters.misuses++, status; }

static int current_device(void) {
    int device;
    return DRIVER(cuCtxGetDevice, hipGetDevice, int *)(&device) ? -1 : device;
}

int wait_for_device(void) { return DRIVER(cuCtxSynchronize, hipDeviceSynchronize, void)(); }

/* It waits for the device, as the real one may. */
int create_handle(Handle **out, size_t own_bytes) {
    is_caller = true;
    int device = current_device();
    if (device < 0) return misuse(NOT_INITIALIZED);
    if (wait_for_device()) return NOT_INITIALIZED;
    void *own_memory = NULL;
    /* Each of AMD's libraries can create a hipBLASLt handle, which ends the process if it finds no memory. */
    if (own_bytes && DRIVER(cuMemAlloc_v2, hipMalloc, void **, size_t)(&own_memory, own_bytes))
        return HIP ? misuse(ALLOC_FAILED) : ALLOC_FAILED;
    if (!(*out = calloc(1, sizeof **out))) return ALLOC_FAILED;
    (*out)->device = device, (*out)->own_memory = own_memory;
    counters.creates++;
    return OK;
}

int destroy_handle(Handle *handle) {
    if (current_device() != handle->device) return misuse(NOT_INITIALIZED);
    if (wait_for_device()) return NOT_INITIALIZED;
    free_own_memory(handle);
    free(handle);
    counters.destroys_by_callers += is_caller;
    counters.destroys++;
    return OK;
}

/* A handle works only on the device that was current at its creation. */
int enter(const Handle *handle) {
    is_caller = true;
    return handle && current_device() == handle->device ? OK : misuse(NOT_INITIALIZED);
}

void free_own_memory(Handle *handle) {
    if (handle->own_memory) DRIVER(cuMemFree_v2, hipFree, void *)(handle->own_memory);
    handle->own_memory = NULL;
}

bool is_capturing(void *stream) {
    int status = 0;
    DRIVER(cuStreamGetCaptureInfo_v2, hipStreamGetCaptureInfo_v2, void *, int *, void *, void *, void *, void *)
    (stream, &status, NULL, NULL, NULL, NULL);
    return status;
}

int launch(void *stream, void (*kernel)(void *), void *argument) {
    int status = DRIVER(cuLaunchHostFunc, hipLaunchHostFunc, void *, void (*)(void *), void *)(stream, kernel, argument);
    return status ? EXECUTION_FAILED : OK;
}
