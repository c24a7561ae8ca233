/* Somebody else's preload. It wraps one function of libc and two of the driver by RTLD_NEXT, and says so. */
#include "driver.h"

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

pid_t getppid(void) {
    puts("neighbour: getppid");
    return NEXT(getppid)();
}

int cuMemAlloc_v2(Address *address, size_t size) {
    fprintf(stderr, "neighbour: cuMemAlloc %zu\n", size);
    return NEXT(cuMemAlloc_v2)(address, size);
}

int cuMemcpyHtoD_v2(Address to, const void *from, size_t size) {
    fprintf(stderr, "neighbour: cuMemcpyHtoD %zu\n", size);
    return NEXT(cuMemcpyHtoD_v2)(to, from, size);
}
