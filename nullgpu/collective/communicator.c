/* The life of a communicator. What a non-blocking one has begun goes on only while it is polled. */
#include "nccl.h"

#include <stdio.h>
#include <unistd.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Clique *cliques;
static bool aborts_hang, destroys_hang;
static int set_up_status;
static _Thread_local bool is_caller;

typedef struct { char bytes[128]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;

#define EACH_COMM(comm) \
    for (Clique *clique_ = cliques; clique_; clique_ = clique_->next) \
        for (Comm **at_ = clique_->member, *comm; at_ < clique_->member + clique_->size; at_++) \
            if ((comm = *at_))

/* Gives every communicator of a device an asynchronous error, after which its kernels never end by themselves. */
API void nullccl_fail(int device, int status) {
    LOCKED;
    EACH_COMM(comm) if (comm->device == device) comm->error = status;
}

/* While this is set, an abort stops its kernels but does not return. */
API void nullccl_hang_aborts(bool hang) {
    LOCKED;
    aborts_hang = hang;
    pthread_cond_broadcast(&changed);
}

/* While this is set, a destroy does not return, as when it waits for the machine's other ranks. */
API void nullccl_hang_destroys(bool hang) {
    LOCKED;
    destroys_hang = hang;
    pthread_cond_broadcast(&changed);
}

/* Makes joining and splitting fail with `status` from now on, once the new handle has been written. */
API void nullccl_fail_set_ups(int status) {
    LOCKED;
    set_up_status = status;
}

/* From 2.19 to 2.25, and so in the RCCL of ROCm 6.2 to 6.4, a job lives in its caller's thread-local storage.
 * Only an abort or a later call on its communicator retires it, and asking for the asynchronous error does not. */
#ifdef NULLCCL_HIP
static pthread_key_t thread_end;

static void count_stranded(const void *thread) {
    EACH_COMM(comm) counters.stranded_jobs += comm->job_owner == thread;
}

static void end_thread(void *thread) {
    LOCKED;
    count_stranded(thread);
}

__attribute__((constructor)) static void watch_threads(void) { pthread_key_create(&thread_end, end_thread); }

static void own_job(Comm *comm) {
    count_stranded(&is_caller);
    pthread_setspecific(thread_end, comm->job_owner = &is_caller);
}
#else
static void own_job(Comm *comm) { (void)comm; }
#endif

/* A communicator takes no call until its last one is known to have succeeded. */
int enter(Comm *comm) {
    if (!comm || comm->stage != READY || comm->aborted) return misuse(INVALID_ARGUMENT);
    if (!comm->error) comm->job_owner = NULL;
    return comm->error;
}

bool is_launching_on(int device) {
    EACH_COMM(comm) if (comm->device == device && comm->stage == LAUNCHING && !comm->aborted) return true;
    return false;
}

static int join(Comm **out, const char *id, int size, int rank, int device, bool blocking) {
    Clique *clique = cliques;
    while (clique && memcmp(clique->id, id, sizeof clique->id)) clique = clique->next;
    if (!clique) {
        if (!(clique = malloc(sizeof *clique))) return SYSTEM_ERROR;
        *clique = (Clique){.next = cliques, .size = size};
        memcpy(clique->id, id, sizeof clique->id);
        cliques = clique;
    }
    if (clique->size != size || clique->member[rank]) return INVALID_USAGE;
    for (int i = 0; i < size; i++)
        if (clique->member[i] && clique->member[i]->device == device) return INVALID_USAGE;
    if (!(*out = malloc(sizeof **out))) return SYSTEM_ERROR;
    **out = (Comm){.clique = clique, .rank = rank, .device = device, .blocking = blocking, .stage = JOINING};
    clique->member[rank] = *out;
    clique->joined++;
    counters.communicators++;
    return (*out)->error = set_up_status;
}

static int try_split(Comm *comm) {
    Comm *const *member = comm->clique->member;
    int n = comm->splits - 1, color = comm->split[n].color, key = comm->split[n].key, size = 0, rank = 0;
    for (int i = 0; i < comm->clique->size; i++) {
        if (member[i]->splits <= n) return IN_PROGRESS;
        if (member[i]->split[n].color != color) continue;
        size++;
        rank += member[i]->split[n].key < key || (member[i]->split[n].key == key && i < comm->rank);
    }
    if (color < 0) return OK;
    char id[128] = {0};
    snprintf(id, sizeof id, "split %d of %p, color %d", n, (void *)comm->clique, color);
    return join(comm->child, id, size, rank, comm->device, comm->split[n].blocking);
}

static int try_finalize(const Comm *comm) {
    for (int i = 0; i < comm->clique->size; i++)
        if (comm->clique->member[i]->stage < FINALIZING) return IN_PROGRESS;
    return comm->queued ? IN_PROGRESS : OK;
}

static int progress(Comm *comm) {
    if (comm->error || comm->stage == READY || comm->stage == FINALIZED) return comm->error;
    int status = comm->polls++ == 0         ? IN_PROGRESS
                 : comm->stage == JOINING   ? (comm->clique->joined < comm->clique->size ? IN_PROGRESS : OK)
                 : comm->stage == SPLITTING ? try_split(comm)
                 : comm->stage == LAUNCHING ? try_launch(comm)
                                            : try_finalize(comm);
    if (status == IN_PROGRESS) return status;
    comm->stage = comm->stage == FINALIZING ? FINALIZED : READY;
    return comm->error = status;
}

int begin(Comm *comm, Stage stage) {
    comm->stage = stage, comm->polls = 0;
    if (!comm->blocking) own_job(comm);
    is_caller = is_caller || stage != FINALIZING;
    int status = IN_PROGRESS;
    while (comm->blocking && (status = progress(comm)) == IN_PROGRESS) {
        pthread_mutex_unlock(&lock);
        usleep(100);
        pthread_mutex_lock(&lock);
    }
    return status;
}

static int read_config(const Config *config, bool *blocking) {
    if (config && (config->magic != 0xcafebeef || config->size < sizeof *config)) return misuse(INVALID_ARGUMENT);
    if (config) *blocking = config->version < 21400 || config->blocking != 0;
    return OK;
}

API int ncclGetUniqueId(UniqueId *id) {
    static atomic_int made;
    *id = (UniqueId){{0}};
    snprintf(id->bytes, sizeof id->bytes, "clique %d of %p", made++, (void *)&made);
    return OK;
}

API int ncclCommInitRankConfig(Comm **out, int size, UniqueId id, int rank, const Config *config) {
    bool blocking = true;
    TRY(read_config(config, &blocking));
    int device = current_device();
    if (device < 0 || size < 1 || size > MAX_RANKS || rank < 0 || rank >= size) return misuse(INVALID_ARGUMENT);
    LOCKED;
    TRY(join(out, id.bytes, size, rank, device, blocking));
    return begin(*out, JOINING);
}

/* The child is written later, as the vendor's is. */
API int ncclCommSplit(Comm *comm, int color, int key, Comm **child, const Config *config) {
    LOCKED;
    TRY(enter(comm));
    if (comm->queued) return misuse(INVALID_USAGE);
    if (comm->splits == sizeof comm->split / sizeof *comm->split) return INTERNAL_ERROR;
    int n = comm->splits;
    comm->split[n].color = color, comm->split[n].key = key, comm->split[n].blocking = comm->blocking;
    TRY(read_config(config, &comm->split[n].blocking));
    comm->splits++, comm->child = child, *child = NULL;
    return begin(comm, SPLITTING);
}

API int ncclCommGetAsyncError(Comm *comm, int *status) {
    LOCKED;
    if (!comm || comm->stage == GONE || comm->aborted) return misuse(INVALID_ARGUMENT);
    return *status = progress(comm), OK;
}

API int ncclCommCount(Comm *comm, int *count) {
    LOCKED;
    if (comm && comm->stage == FINALIZED) comm->job_owner = NULL;
    else TRY(enter(comm));
    return *count = comm->clique->size, OK;
}

API int ncclCommFinalize(Comm *comm) {
    LOCKED;
    TRY(enter(comm));
    return begin(comm, FINALIZING);
}

static void free_buffers(Comm *comm) {
    for (int i = 0; i <= MAX_RANKS; i++)
        if (comm->buffer[i]) release(comm->buffer[i]);
}

API int ncclCommDestroy(Comm *comm) {
    {
        LOCKED;
        if (!comm || comm->stage != FINALIZED) return misuse(INVALID_USAGE);
        comm->stage = GONE;
        counters.begun_destroys++;
        while (destroys_hang) pthread_cond_wait(&changed, &lock);
    }
    free_buffers(comm);
    counters.destroys_by_callers += is_caller;
    counters.destroys++;
    return OK;
}

API int ncclCommAbort(Comm *comm) {
    {
        LOCKED;
        if (!comm || comm->stage == GONE || comm->aborted || comm->blocking) return misuse(INVALID_USAGE);
        comm->aborted = true, comm->job_owner = NULL;
        pthread_cond_broadcast(&changed);
        while (comm->queued || aborts_hang) pthread_cond_wait(&changed, &lock);
        comm->stage = GONE;
    }
    free_buffers(comm);
    counters.aborts++;
    return OK;
}
