/* The HIP runtime (libamdhip64), as a thin layer over the sources in ../src.
 *
 * Those are compiled with NULLGPU_HIP, and their CUDA names are not exported. Unlike
 * the real runtime, a failed device returns its error and does not abort the process.
 */
#include "../driver/nullgpu.h"

enum { ROCM_7 = 70000000, ROCM_7_1 = 70100000, CAN_MAP = 89, CUDA_CAN_MAP = 102, COPY_BY_ADDRESS = 4 };
enum { MAJOR = 23, CUDA_MAJOR = 75, MINOR = 61, CUDA_MINOR = 76 };

static int hip_version = 70125424;

/* Sets the version that the runtime reports, and whose way of importing a descriptor it follows. */
API void nullgpu_set_hip_version(int version) { hip_version = version; }

API int hipPeekAtLastError(void) { return cudaPeekAtLastError(); }
API int hipGetLastError(void) { return cudaGetLastError(); }

API const char *hipGetErrorName(int status) {
    static const struct { int status; const char *name; } names[] = {
        {OK, "hipSuccess"},
        {INVALID_VALUE, "hipErrorInvalidValue"},
        {OUT_OF_MEMORY, "hipErrorOutOfMemory"},
        {NO_DEVICE, "hipErrorNoDevice"},
        {INVALID_DEVICE, "hipErrorInvalidDevice"},
        {INVALID_CONTEXT, "hipErrorInvalidContext"},
        {INVALID_HANDLE, "hipErrorInvalidHandle"},
        {ILLEGAL_STATE, "hipErrorIllegalState"},
        {NOT_READY, "hipErrorNotReady"},
        {ILLEGAL_ADDRESS, "hipErrorIllegalAddress"},
        {NOT_SUPPORTED, "hipErrorNotSupported"},
        {CAPTURE_UNSUPPORTED, "hipErrorStreamCaptureUnsupported"},
        {CAPTURE_INVALIDATED, "hipErrorStreamCaptureInvalidated"},
        {CAPTURE_MERGE, "hipErrorStreamCaptureMerge"},
        {CAPTURE_UNMATCHED, "hipErrorStreamCaptureUnmatched"},
        {CAPTURE_UNJOINED, "hipErrorStreamCaptureUnjoined"},
        {CAPTURE_ISOLATION, "hipErrorStreamCaptureIsolation"},
        {CAPTURE_IMPLICIT, "hipErrorStreamCaptureImplicit"},
        {CAPTURED_EVENT, "hipErrorCapturedEvent"},
        {CAPTURE_WRONG_THREAD, "hipErrorStreamCaptureWrongThread"},
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i].status == status) return names[i].name;
    return "hipErrorUnknown";
}

API const char *hipGetErrorString(int status) {
    const char *text;
    return cuGetErrorString(status, &text) ? "unknown error" : text;
}

/* The end of a failed capture leaves its first stream in it, as before ROCm's fixes of 2026. Only an
 * invalidated one can begin again. */
enum { STILL_ACTIVE = 1, STILL_INVALIDATED = 2 };

static int failed_status(const Stream *s) { return (uintptr_t)s > 2 ? s->failed_status : 0; }

static int begin_capture(Stream *s, int mode) {
    if (failed_status(s) == STILL_ACTIVE) return misuse(ILLEGAL_STATE, __func__, "already capturing");
    if (failed_status(s)) s->failed_status = 0;
    return cuStreamBeginCapture_v2(s, mode);
}

static int end_capture(Stream *s, void **graph) {
    int status = cuStreamEndCapture(s, graph);
    if (status == CAPTURE_UNJOINED) s->failed_status = STILL_ACTIVE;
    if (status == CAPTURE_INVALIDATED) s->failed_status = STILL_INVALIDATED;
    return status;
}

static int query_stream(Stream *s) {
    if (!failed_status(s)) return cuStreamQuery(s);
    s->failed_status = STILL_INVALIDATED;
    return CAPTURE_UNSUPPORTED;
}

static int capture_info(Stream *s, int *status, uint64_t *id, void **graph, void **nodes, size_t *count) {
    TRY(cuStreamGetCaptureInfo_v3(s, status, id, graph, nodes, NULL, count));
    if (failed_status(s)) *status = failed_status(s);
    return OK;
}

/* Every thread has a current device, which is 0 until it chooses another. */
#define HIP_CALL(name, parameters, call) \
    API int hip##name parameters { TRY(note(cuInit(0))); if (!current) current = devices; return note(call); }
/* A call that names a device by its ordinal. */
#define ON(ordinal, call) (valid_device(ordinal) ? (call) : INVALID_DEVICE)

HIP_CALL(Init, (unsigned flags), cuInit(flags))
HIP_CALL(RuntimeGetVersion, (int *version), (*version = hip_version, OK))
HIP_CALL(GetDeviceCount, (int *count), (*count = device_count, OK))
HIP_CALL(GetDevice, (int *d), (*d = current->ordinal, OK))
HIP_CALL(SetDevice, (int d), ON(d, (current = &devices[d], OK)))
HIP_CALL(DeviceGet, (int *device, int d), cuDeviceGet(device, d))
HIP_CALL(DeviceGetName, (char *name, int length, int d), cuDeviceGetName(name, length, d))
HIP_CALL(DeviceGetAttribute, (int *value, int which, int d),
         which == CAN_MAP ? cuDeviceGetAttribute(value, CUDA_CAN_MAP, d)
         : which == MAJOR ? cuDeviceGetAttribute(value, CUDA_MAJOR, d)
         : which == MINOR ? cuDeviceGetAttribute(value, CUDA_MINOR, d)
                          : INVALID_VALUE)
HIP_CALL(GetDevicePropertiesR0600, (void), NOT_SUPPORTED) /* its presence marks ROCm 6 and later */
HIP_CALL(DeviceTotalMem, (size_t *bytes, int d), cuDeviceTotalMem_v2(bytes, d))
HIP_CALL(DeviceCanAccessPeer, (int *can, int d, int peer), cuDeviceCanAccessPeer(can, d, peer))
HIP_CALL(DeviceEnablePeerAccess, (int peer), ON(peer, cuCtxEnablePeerAccess(&devices[peer])))
HIP_CALL(DeviceGetStreamPriorityRange, (int *least, int *most), cuCtxGetStreamPriorityRange(least, most))
HIP_CALL(DeviceSynchronize, (void), cuCtxSynchronize())

HIP_CALL(StreamCreateWithPriority, (Stream **out, unsigned flags, int priority),
         cuStreamCreateWithPriority(out, flags, priority))
HIP_CALL(StreamDestroy, (Stream *s), cuStreamDestroy_v2(s))
HIP_CALL(StreamGetDevice, (Stream *s, int *d), cuStreamGetDevice(s, d))
HIP_CALL(StreamGetFlags, (Stream *s, unsigned *flags), s ? cuStreamGetFlags(s, flags) : INVALID_VALUE)
HIP_CALL(StreamGetPriority, (Stream *s, int *priority), cuStreamGetPriority(s, priority))
HIP_CALL(StreamQuery, (Stream *s), query_stream(s))
HIP_CALL(StreamWaitEvent, (Stream *s, Event *e, unsigned flags), cuStreamWaitEvent(s, e, flags))
HIP_CALL(LaunchHostFunc, (Stream *s, void (*function)(void *), void *data), cuLaunchHostFunc(s, function, data))

HIP_CALL(EventCreateWithFlags, (Event **out, unsigned flags), cuEventCreate(out, flags))
HIP_CALL(EventDestroy, (Event *e), cuEventDestroy_v2(e))
HIP_CALL(EventRecord, (Event *e, Stream *s), cuEventRecord(e, s))
HIP_CALL(EventQuery, (Event *e), cuEventQuery(e))
HIP_CALL(EventSynchronize, (Event *e), cuEventSynchronize(e))
HIP_CALL(EventElapsedTime, (float *ms, Event *start, Event *end), cuEventElapsedTime(ms, start, end))

HIP_CALL(ThreadExchangeStreamCaptureMode, (int *mode), cuThreadExchangeStreamCaptureMode(mode))
HIP_CALL(StreamBeginCapture, (Stream *s, int mode), begin_capture(s, mode))
HIP_CALL(StreamEndCapture, (Stream *s, void **graph), end_capture(s, graph))
HIP_CALL(StreamGetCaptureInfo_v2, (Stream *s, int *status, uint64_t *id, void **graph, void **nodes, size_t *count),
         capture_info(s, status, id, graph, nodes, count))
HIP_CALL(GraphInstantiateWithFlags, (Graph **out, Graph *graph, uint64_t flags),
         cuGraphInstantiateWithFlags(out, graph, flags))
HIP_CALL(GraphLaunch, (Graph *executable, Stream *s), cuGraphLaunch(executable, s))
HIP_CALL(GraphDestroy, (Graph *graph), cuGraphDestroy(graph))
HIP_CALL(GraphExecDestroy, (Graph *executable), cuGraphExecDestroy(executable))

HIP_CALL(MemcpyDtoDAsync, (DevicePtr to, DevicePtr from, size_t size, Stream *s),
         cuMemcpyDtoDAsync_v2(to, from, size, s))
ALIAS(hipMemcpyHtoDAsync, hipMemcpyDtoDAsync);
ALIAS(hipMemcpyDtoHAsync, hipMemcpyDtoDAsync);
HIP_CALL(MemcpyAsync, (DevicePtr to, DevicePtr from, size_t size, int kind, Stream *s),
         kind == COPY_BY_ADDRESS ? cuMemcpyAsync(to, from, size, s) : INVALID_VALUE)
HIP_CALL(MemsetD8Async, (DevicePtr to, unsigned char value, size_t size, Stream *s),
         cuMemsetD8Async(to, value, size, s))

HIP_CALL(MemGetInfo, (size_t *available, size_t *total), cuMemGetInfo_v2(available, total))
HIP_CALL(Malloc, (DevicePtr *out, size_t size), size ? cuMemAlloc_v2(out, size) : (*out = 0, OK))
HIP_CALL(MallocAsync, (DevicePtr *out, size_t size, Stream *s), cuMemAllocAsync(out, size, s))
HIP_CALL(Free, (DevicePtr address), cuMemFree_v2(address))
HIP_CALL(HostMalloc, (void **out, size_t size, unsigned flags), cuMemHostAlloc(out, size, flags))
HIP_CALL(HostFree, (void *address), cuMemFreeHost(address))
HIP_CALL(IpcGetMemHandle, (IpcHandle *handle, DevicePtr address), cuIpcGetMemHandle(handle, address))
HIP_CALL(IpcOpenMemHandle, (DevicePtr *out, IpcHandle handle, unsigned flags),
         cuIpcOpenMemHandle_v2(out, handle, flags))
HIP_CALL(IpcCloseMemHandle, (DevicePtr address), cuIpcCloseMemHandle(address))

HIP_CALL(MemGetAllocationGranularity, (size_t *out, const AllocationProp *prop, int option),
         cuMemGetAllocationGranularity(out, prop, option))
HIP_CALL(MemAddressReserve, (DevicePtr *out, size_t size, size_t alignment, DevicePtr hint, uint64_t flags),
         hip_version < ROCM_7 && (!size || size % PAGE) ? OUT_OF_MEMORY
                                                        : cuMemAddressReserve(out, size, alignment, hint, flags))
HIP_CALL(MemAddressFree, (DevicePtr start, size_t size), cuMemAddressFree(start, size))
HIP_CALL(MemCreate, (uint64_t *handle, size_t size, const AllocationProp *prop, uint64_t flags),
         cuMemCreate(handle, size, prop, flags))
HIP_CALL(MemRelease, (uint64_t handle), cuMemRelease(handle))
HIP_CALL(MemMap, (DevicePtr start, size_t size, size_t offset, uint64_t handle, uint64_t flags),
         cuMemMap(start, size, offset, handle, flags))
HIP_CALL(MemSetAccess, (DevicePtr start, size_t size, const AccessDesc *access, size_t count),
         cuMemSetAccess(start, size, access, count))
HIP_CALL(MemUnmap, (DevicePtr start, size_t size), cuMemUnmap(start, size))
HIP_CALL(MemExportToShareableHandle, (int *descriptor, uint64_t handle, int type, uint64_t flags),
         cuMemExportToShareableHandle(descriptor, handle, type, flags))
/* Before ROCm 7.1 the argument points to the descriptor. */
HIP_CALL(MemImportFromShareableHandle, (uint64_t *handle, void *from, int type),
         cuMemImportFromShareableHandle(handle, hip_version < ROCM_7_1 ? (void *)(intptr_t)*(int *)from : from, type))
