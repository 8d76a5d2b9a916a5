/* A library that stands in front of another, so that a test can watch each call and make it fail.
 *
 * FUNCTIONS(X) lists the names. One signature serves them all: it passes on every argument register, and
 * more words of the stack than any of them takes.
 */
#include <dlfcn.h>
#include <stdbool.h>

#define API __attribute__((visibility("default")))
#define EIGHT(type, p) type p##0, type p##1, type p##2, type p##3, type p##4, type p##5, type p##6, type p##7
#define ALL(word, real) EIGHT(word, a), EIGHT(word, b), EIGHT(word, c), EIGHT(word, d), EIGHT(real, x)

/* `before` returns the status to fail with, or 0 to let the call through. */
typedef struct {
    void *context;
    int (*before)(void *context, const char *name);
    void (*after)(void *context, const char *name, int status);
} Watcher;

static Watcher watcher;

#define FORWARD(name)                                        \
    static long (*real_##name)(ALL(long, double));           \
    API long name(ALL(long, double)) {                       \
        long status = watcher.before(watcher.context, #name); \
        if (status) return status;                           \
        status = real_##name(ALL(, ));                       \
        watcher.after(watcher.context, #name, (int)status);  \
        return status;                                       \
    }
FUNCTIONS(FORWARD)

API bool front_attach(const char *path, const Watcher *given) {
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    watcher = *given;
#define FIND(name) &&(real_##name = dlsym(library, #name))
    return library FUNCTIONS(FIND);
}
