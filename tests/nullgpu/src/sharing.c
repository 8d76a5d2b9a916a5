/* Memory that other processes can see. All of it needs the `sharing` switch.
 *
 * Each copy of the library counts as a process of its own.
 */
#include "ranges.h"

enum { HANDLE_DESCRIPTOR = 1, IPC_MAGIC = 0x4e49504b };
/* The words of an IpcHandle. */
enum { MAGIC, PROCESS, LIBRARY, DESCRIPTOR, OFFSET, SIZE };

/* The descriptor stands for the handle, and cannot be imported. */
API int cuMemExportToShareableHandle(int *descriptor, uint64_t handle, int type, uint64_t flags) {
    if (!switches.sharing) return NOT_SUPPORTED;
    LOCKED;
    Range *physical = find(&physicals, handle, 1);
    if (!physical || !physical->handles) return misuse(INVALID_VALUE, __func__, "not a live handle");
    if (flags || type != HANDLE_DESCRIPTOR || !(physical->handle_types & type))
        return misuse(INVALID_VALUE, __func__, "not created for this kind of export");
    if ((*descriptor = memfd_create("nullgpu-export", MFD_CLOEXEC)) < 0) return OUT_OF_MEMORY;
    physical->exported = true;
    return OK;
}
RETURNS(cuMemImportFromShareableHandle, NOT_SUPPORTED)

API int cuIpcGetMemHandle(IpcHandle *handle, DevicePtr address) {
    if (!switches.sharing) return NOT_SUPPORTED;
    NEED_CONTEXT();
    LOCKED;
    Range *range = find_start(address, ALLOCATION);
    if (!range) return misuse(INVALID_VALUE, __func__, "not the start of a plain allocation");
    *handle = (IpcHandle){{[MAGIC] = IPC_MAGIC, [PROCESS] = getpid(), [LIBRARY] = (uintptr_t)devices,
                           [DESCRIPTOR] = memory_file, [OFFSET] = range->offset, [SIZE] = range->size}};
    return OK;
}

/* The exporter's file of real memory, or -1. */
static int open_memory_file(const IpcHandle *handle) {
    char path[64], target[64] = "";
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)handle->words[PROCESS], (int)handle->words[DESCRIPTOR]);
    if (readlink(path, target, sizeof target - 1) < 0 || strcmp(target, "/memfd:nullgpu (deleted)")) return -1;
    return open(path, O_RDWR | O_CLOEXEC);
}

API int cuIpcOpenMemHandle_v2(DevicePtr *out, IpcHandle handle, unsigned flags) {
    (void)flags;
    if (!switches.sharing) return NOT_SUPPORTED;
    NEED_CONTEXT();
    const uint64_t *words = handle.words;
    if (words[MAGIC] != IPC_MAGIC || !words[SIZE]) return misuse(INVALID_VALUE, __func__, "not a handle");
    if (words[PROCESS] == (uint64_t)getpid() && words[LIBRARY] == (uintptr_t)devices)
        return misuse(INVALID_CONTEXT, __func__, "exported by this process");
    int file = switches.real_memory ? open_memory_file(&handle) : -1;
    if (switches.real_memory && file < 0) return misuse(INVALID_VALUE, __func__, "its exporter is gone");
    LOCKED;
    if ((*out = take_space(words[SIZE], GRANULE, 0))) {
        back_range(*out, words[SIZE], file, words[OFFSET]);
        make_accessible(*out, words[SIZE], true);
        insert(&spaces, (Range){*out, words[SIZE], IMPORT, .device = current});
        current->count.live_imports++;
    }
    if (file >= 0) close(file);
    return *out ? OK : OUT_OF_MEMORY;
}

API int cuIpcCloseMemHandle(DevicePtr address) {
    NEED_CONTEXT();
    return free_range(address, IMPORT, __func__);
}
