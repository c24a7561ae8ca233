/* Reaches the driver in every way, and prints which file each function lies in. Each way allocates and fills a buffer.
 * After a line on stdin it checks them all. With LINKED it also calls the driver directly. */
#include "driver.h"

enum { SIZE = 4 * MIB, VERSION = 12080, PER_THREAD = 2 };

static void *driver;
static __typeof__(cuGetProcAddress) *get_v1;
static __typeof__(cuGetProcAddress_v2) *get_v2;
static __typeof__(cuMemcpyDtoH_v2) *readers[16];
static Address buffers[16];
static int count;

static void *look_up(__typeof__(cuGetProcAddress_v2) *get, const char *name, int flags) {
    void *function;
    MUST(get(name, &function, VERSION, flags, NULL));
    return function;
}

static void *look_up_v1(const char *name) {
    void *function;
    MUST(get_v1(name, &function, 11030, 0));
    return function;
}

static void try_way(const char *way, int (*allocate)(Address *, size_t), __typeof__(cuMemsetD8_v2) *fill, void *read) {
    printf("%s: %s %s %s\n", way, file_of(allocate), file_of(fill), file_of(read));
    MUST(allocate(&buffers[count], SIZE));
    MUST(fill(buffers[count], count + 1, SIZE));
    readers[count++] = read;
}

#define SYMBOL(name) ((__typeof__(name) *)dlsym(driver, #name))

int main(void) {
    Handle context;
    setlinebuf(stdout);
    MUST(!(driver = dlopen("libcuda.so.1", RTLD_NOW)));
    get_v1 = SYMBOL(cuGetProcAddress), get_v2 = SYMBOL(cuGetProcAddress_v2);
    MUST(((int (*)(unsigned))look_up(get_v2, "cuInit", 0))(0));
    MUST(SYMBOL(cuDevicePrimaryCtxRetain)(&context, 0));
    MUST(SYMBOL(cuCtxSetCurrent)(context));
#ifdef LINKED
    try_way("linked", cuMemAlloc_v2, cuMemsetD8_v2, cuMemcpyDtoH_v2);
    try_way("default scope", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"), dlsym(RTLD_DEFAULT, "cuMemsetD8_v2"),
            dlsym(RTLD_DEFAULT, "cuMemcpyDtoH_v2"));
    try_way("linked cuGetProcAddress_v2", look_up(cuGetProcAddress_v2, "cuMemAlloc", 0),
            look_up(cuGetProcAddress_v2, "cuMemsetD8", 0), look_up(cuGetProcAddress_v2, "cuMemcpyDtoH", 0));
#endif
    try_way("dlsym", SYMBOL(cuMemAlloc_v2), SYMBOL(cuMemsetD8_v2), SYMBOL(cuMemcpyDtoH_v2));
    try_way("dlsym, per thread", SYMBOL(cuMemAlloc_v2), dlsym(driver, "cuMemsetD8_v2_ptds"),
            dlsym(driver, "cuMemcpyDtoH_v2_ptds"));
    try_way("cuGetProcAddress", look_up_v1("cuMemAlloc"), look_up_v1("cuMemsetD8"), look_up_v1("cuMemcpyDtoH"));
    /* As the runtime does, it asks the function for itself. */
    get_v2 = look_up(get_v2, "cuGetProcAddress", 0);
    for (int flags = 0; flags <= PER_THREAD; flags += PER_THREAD)
        try_way(flags ? "cuGetProcAddress_v2, per thread" : "cuGetProcAddress_v2", look_up(get_v2, "cuMemAlloc", flags),
                look_up(get_v2, "cuMemsetD8", flags), look_up(get_v2, "cuMemcpyDtoH", flags));
    MUST(look_up(get_v2, "cuMemsetD8", 0) == look_up(get_v2, "cuMemsetD8", PER_THREAD));
    puts("ready");

    getchar();
    static unsigned char found[SIZE];
    for (int way = 0; way < count; way++) {
        MUST(readers[way](found, buffers[way], SIZE));
        for (size_t at = 0; at < SIZE; at++) MUST(found[at] != way + 1);
    }
    puts("ok");
}
