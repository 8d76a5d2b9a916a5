/* Copies and fills.
 *
 * By default they happen at once, and device memory reads as zeros. With
 * `real_memory` they move its bytes. With `ordered_work` the asynchronous ones
 * run in their stream's order, and treat pageable memory as a driver may: a
 * source is staged during the call, and a destination makes the call wait.
 */
#include "nullgpu.h"

typedef struct {
    uintptr_t to, from;  /* `from` is 0 for a fill */
    size_t size;
    int to_type, from_type;
    uint32_t pattern;    /* what a fill repeats */
    void *staged;        /* the copy of a pageable source, which `from` then names */
    Device *device;
} Transfer;

static int check(Transfer *transfer) {
    TRY(check_range(transfer->to, transfer->size, &transfer->to_type));
    if (transfer->from) return check_range(transfer->from, transfer->size, &transfer->from_type);
    return transfer->to_type == MEMORY_DEVICE ? OK : misuse(INVALID_VALUE, "memset", "not device memory");
}

static void perform(const Transfer *transfer) {
    char *to = (char *)transfer->to;
    if (!switches.real_memory && transfer->to_type == MEMORY_DEVICE) return;
    if (!switches.real_memory && transfer->from_type == MEMORY_DEVICE) memset(to, 0, transfer->size);
    else if (transfer->from) memmove(to, (void *)transfer->from, transfer->size);
    else if (transfer->pattern == (transfer->pattern & 0xff) * 0x01010101) memset(to, transfer->pattern, transfer->size);
    else for (size_t i = 0; i < transfer->size; i += 4) memcpy(to + i, &transfer->pattern, 4);
}

/* Memory that went away while the work was queued fails the device. */
static void perform_queued(void *argument) {
    Transfer *queued = argument, present = *queued;
    if (check(&present) || present.to_type != queued->to_type || present.from_type != queued->from_type)
        queued->device->fault = ILLEGAL_ADDRESS;
    else perform(queued);
    free(queued->staged);
    free(queued);
}

static int submit(Transfer transfer, Stream *stream) {
    CHECK_FAULT(current);
    if (!transfer.size) return OK;
    TRY(check(&transfer));
    if (!switches.ordered_work) return perform(&transfer), OK;
    NEED_CONTEXT();
    int capturing;
    TRY(cuStreamIsCapturing(stream, &capturing));
    if (capturing) return OK; /* graphs replay nothing */
    if (!transfer.to_type) {
        TRY(cuStreamSynchronize(stream));
        return perform(&transfer), OK;
    }
    Transfer *queued = malloc(sizeof *queued);
    if (!queued) abort();
    if (transfer.from && !transfer.from_type) {
        if (!(transfer.staged = malloc(transfer.size))) abort();
        transfer.from = (uintptr_t)memcpy(transfer.staged, (void *)transfer.from, transfer.size);
    }
    transfer.device = current;
    *queued = transfer;
    int status = cuLaunchHostFunc(stream, perform_queued, queued);
    if (status) free(transfer.staged), free(queued);
    return status;
}

API int cuMemcpyAsync(DevicePtr to, DevicePtr from, size_t size, Stream *stream) {
    if (size && !(to && from)) return misuse(INVALID_VALUE, __func__, "a null address");
    return submit((Transfer){.to = to, .from = from, .size = size}, stream);
}
ALIAS(cuMemcpyHtoDAsync_v2, cuMemcpyAsync);
ALIAS(cuMemcpyDtoHAsync_v2, cuMemcpyAsync);
ALIAS(cuMemcpyDtoDAsync_v2, cuMemcpyAsync);

API int cuMemcpyPeerAsync(DevicePtr to, Device *to_context, DevicePtr from, Device *from_context, size_t size,
                          Stream *stream) {
    (void)to_context, (void)from_context;
    return cuMemcpyAsync(to, from, size, stream);
}

/* The synchronous copies wait for the default stream. */
API int cuMemcpy(DevicePtr to, DevicePtr from, size_t size) {
    TRY(cuStreamSynchronize(NULL));
    TRY(cuMemcpyAsync(to, from, size, NULL));
    return switches.ordered_work ? cuStreamSynchronize(NULL) : OK;
}
ALIAS(cuMemcpyHtoD_v2, cuMemcpy);
ALIAS(cuMemcpyDtoH_v2, cuMemcpy);
ALIAS(cuMemcpyDtoD_v2, cuMemcpy);

API int cuMemsetD8Async(DevicePtr to, unsigned char value, size_t size, Stream *stream) {
    return submit((Transfer){.to = to, .size = size, .pattern = value * 0x01010101u}, stream);
}

API int cuMemsetD32Async(DevicePtr to, unsigned value, size_t count, Stream *stream) {
    return submit((Transfer){.to = to, .size = 4 * count, .pattern = value}, stream);
}

API int cuMemsetD8_v2(DevicePtr to, unsigned char value, size_t size) { return cuMemsetD8Async(to, value, size, NULL); }
API int cuMemsetD32_v2(DevicePtr to, unsigned value, size_t count) { return cuMemsetD32Async(to, value, count, NULL); }
