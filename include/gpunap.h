/* What an application may tell gpunap. Nothing needs linking: the calls find the preloaded library, or return
 * GPUNAP_UNAVAILABLE. With glibc before 2.34, link with -ldl. */
#ifndef GPUNAP_H
#define GPUNAP_H

#include <dlfcn.h>
#include <inttypes.h>
#include <stdint.h>
#include <stdio.h>

enum {
    GPUNAP_OK = 0,
    GPUNAP_NOT_DEVICE_MEMORY = 1, /* part of the range is not allocated; nothing was declared */
    GPUNAP_UNAVAILABLE = 2        /* the program does not run under gpunap */
};

/* Declares `size` bytes of device memory dead for the next checkpoint only. They are not saved, and read as zeros
 * afterwards, also if that checkpoint fails. Freeing or unmapping memory withdraws its declarations.
 *
 * A checkpoint can come at any moment: call gpunap_withdraw_dead before the range holds anything of value again. */
static inline int gpunap_declare_dead(uint64_t device_address, uint64_t size) {
    int (*call)(uint64_t, uint64_t);
    *(void **)&call = dlsym((void *)0 /* RTLD_DEFAULT */, "gpunap_v1_declare_dead");
    return call ? call(device_address, size) : GPUNAP_UNAVAILABLE;
}

/* Withdraws all declarations. It waits for a checkpoint that is in progress. */
static inline int gpunap_withdraw_dead(void) {
    int (*call)(void);
    *(void **)&call = dlsym((void *)0 /* RTLD_DEFAULT */, "gpunap_v1_withdraw_dead");
    return call ? call() : GPUNAP_UNAVAILABLE;
}

/* The id of the replica that this process belongs to, or 0 in the original. Replicas begin with the same random state,
 * so seed each with this. It changes when a snapshot is restored, so ask each time. It needs no library. */
static inline uint64_t gpunap_replica(void) {
    uint64_t id = 0;
    FILE *mark = fopen("/dev/shm/gpunap-replica", "re");
    if (!mark) return 0;
    if (fscanf(mark, "%16" SCNx64, &id) != 1) id = 0;
    fclose(mark);
    return id;
}

#endif
