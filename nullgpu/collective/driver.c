/* The way to the stand-in driver, the counters, and the texts of errors. */
#include "nccl.h"

#include <dlfcn.h>

#ifdef NULLCCL_HIP
#define EITHER(cuda, hip) hip
#else
#define EITHER(cuda, hip) cuda
#endif
#define DRIVER(cuda, hip, ...) ((int (*)(__VA_ARGS__))dlsym(driver, EITHER(#cuda, #hip)))

Counters counters;
static void *driver;

/* Names the copy of the driver to work on. This and the next have the names that the test kit loads a library by. */
API bool nullblas_attach(const char *path) { return (driver = dlopen(path, RTLD_NOW | RTLD_NOLOAD)); }

API uint64_t nullblas_counter(const char *name) {
#define X(counter) if (!strcmp(name, #counter)) return counters.counter;
    COUNTERS(X)
#undef X
    return UINT64_MAX;
}

int misuse(int status) {
    counters.misuses++;
    return status;
}

int current_device(void) {
    int device;
    return DRIVER(cuCtxGetDevice, hipGetDevice, int *)(&device) ? -1 : device;
}

int allocate(void **out, size_t bytes) {
    return DRIVER(cuMemAlloc_v2, hipMalloc, void **, size_t)(out, bytes) ? DEVICE_ERROR : OK;
}

/* It waits for the device. An abort on one that has failed comes with none current, and can free nothing. */
void release(void *memory) {
    if (current_device() >= 0) DRIVER(cuMemFree_v2, hipFree, void *)(memory);
}

int launch(void *stream, void (*kernel)(void *), void *argument) {
    int status = DRIVER(cuLaunchHostFunc, hipLaunchHostFunc, void *, void (*)(void *), void *)(stream, kernel, argument);
    return status ? DEVICE_ERROR : OK;
}

static _Atomic int release_number = EITHER(23203, 22606);

API void nullccl_set_version(int version) { release_number = version; }

API int ncclGetVersion(int *version) { return *version = release_number, OK; }

API const char *ncclGetErrorString(int status) {
    return status == REMOTE_ERROR ? "a remote process has gone" : status ? "the stand-in refused" : "no error";
}

API const char *ncclGetLastError(const Comm *comm) { return (void)comm, ""; }

/* Older releases of RCCL lack it. */
#ifndef NULLCCL_HIP
API int ncclCommMemStats(Comm *comm, int stat, uint64_t *value) {
    LOCKED;
    TRY(enter(comm));
    if (stat != 3) return INVALID_ARGUMENT;
    *value = 0;
    for (int i = 0; i <= MAX_RANKS; i++) *value += comm->buffer[i] ? CONNECTION_BYTES : 0;
    return OK;
}
#endif
