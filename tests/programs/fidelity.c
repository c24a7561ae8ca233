/* As answers.c, for what VMM memory does differently from cuMemAlloc's: waiting, green contexts, CUDA IPC, abilities. */
#include "driver.h"

#include <sys/wait.h>

enum { BULK = 3 * MIB + 5, CONTEXT = 1, SYNC_MEMOPS = 6, DECOMPRESS = 21, FABRIC = 8 };

static const char *topic;
static Handle primary;
static volatile uint32_t *flags;
static Address flags_address;

#define SHOW(value) printf("%s / %s: %ld\n", topic, #value, (long)(value))
/* Shows whether a call waits for earlier work in a stream. */
#define WAITS(stream, call) (hold(stream), show_wait(#call, call, stream))

static Address allocate(size_t size) {
    Address address;
    MUST(cuMemAlloc_v2(&address, size));
    return address;
}

static pthread_t releaser;

/* The simulator's work runs only when something waits for it. A GPU's has to be held back. */
static void *release(void *unused) {
    if (!dlsym(RTLD_DEFAULT, "gpunap_simulated_driver")) usleep(150000);
    flags[0] = 1;
    return NULL;
}

static void hold(Handle stream) {
    flags[0] = flags[1] = 0;
    MUST(cuStreamWaitValue32_v2(stream, flags_address, 1, 0) || cuStreamWriteValue32_v2(stream, flags_address + 4, 1, 0));
    MUST(pthread_create(&releaser, NULL, release, NULL));
}

static void show_wait(const char *call, int result, Handle stream) {
    printf("%s / %s: %d %s\n", topic, call, result, flags[1] ? "waits" : "returns early");
    MUST(pthread_join(releaser, NULL) || cuStreamSynchronize(stream));
}

/* The whole word shows, and so the width of the write. */
static void show_attribute(const char *memory, int which, Address address) {
    uint64_t alone = 0xaaaaaaaaaaaaaaaa, listed = alone;
    int results[] = {cuPointerGetAttribute(&alone, which, address), cuPointerGetAttributes(1, &which, (void *[]){&listed}, address)};
    printf("%s / attribute %d of %s: %d %d ", topic, which, memory, results[0], results[1]);
    if (which == CONTEXT) puts(alone == (uint64_t)primary && listed == alone ? "primary" : "other");
    else printf("%#lx %#lx\n", alone, listed);
}

static int mark(Address address, unsigned value) { return cuPointerSetAttribute(&value, SYNC_MEMOPS, address); }

static void copies(Address marked, Address plain) {
    static char host[64];
    uint64_t flat[16] = {[2] = 2, [4] = marked, [6] = 512, [9] = 2, [11] = plain, [13] = 512, [14] = 64, [15] = 2};
    uint64_t solid[25] = {[4] = 2, [6] = plain, [9] = 512, [10] = 2, [15] = 2, [17] = marked, [20] = 512, [21] = 2, [22] = 64, 2, 2};
    WAITS(NULL, cuMemsetD8_v2(marked + 9, 0, 64));
    WAITS(NULL, cuMemsetD2D8_v2(marked, 512, 0, 64, 2));
    WAITS(NULL, cuMemcpyDtoD_v2(marked, plain, 64));
    WAITS(NULL, cuMemcpyDtoD_v2(plain, marked, 64));
    WAITS(NULL, cuMemcpyPeer(plain, primary, marked, primary, 64));
    WAITS(NULL, cuMemcpyHtoD_v2(marked, host, 64));
    WAITS(NULL, cuMemcpy2D_v2(flat));
    WAITS(NULL, cuMemcpy3D_v2(solid));
    WAITS(NULL, cuMemsetD32Async(marked, 0, 64, NULL));
    WAITS(NULL, cuMemsetD8_v2(plain, 0, 64));
}

static void memops(void) {
    Address marked = allocate(BULK), plain = allocate(BULK), untouched = allocate(BULK);
    /* The driver loads its own kernels on first use, and waits for that. */
    MUST(cuMemsetD2D8_v2(marked, 512, 0, 64, 2) || cuMemsetD8_v2(marked + 9, 0, 64) || cuMemcpyDtoD_v2(marked, plain, 64));
    MUST(cuCtxSynchronize());
    topic = "at first";
    show_attribute("an allocation", SYNC_MEMOPS, marked);
    WAITS(NULL, cuMemsetD8_v2(marked, 0, 64));
    WAITS(NULL, cuMemsetD8_v2(marked, 0, 64) || mark(marked, 1));
    WAITS(NULL, mark(untouched, 1));
    Address earlier = allocate(BULK);
    MUST(cuMemsetD8_v2(earlier, 0, 64) || cuCtxSynchronize());
    WAITS(NULL, mark(earlier, 1));
    topic = "marked";
    show_attribute("an allocation", SYNC_MEMOPS, marked + BULK - 1);
    copies(marked, plain);
    topic = "unmarked";
    SHOW(mark(marked, 0));
    show_attribute("an allocation", SYNC_MEMOPS, marked);
    WAITS(NULL, cuMemsetD8_v2(marked, 0, 64));
    topic = "odd values";
    SHOW(mark(marked, 2));
    show_attribute("two", SYNC_MEMOPS, marked);
    SHOW(mark(plain, 256));
    show_attribute("256", SYNC_MEMOPS, plain);
}

static Handle create_green(Handle *as_context, Handle *stream) {
    uint64_t all[18], part[18];
    unsigned count = 1;
    Handle description, green;
    MUST(cuDeviceGetDevResource(0, all, 1) || cuDevSmResourceSplitByCount(part, &count, all, NULL, 0, 2));
    MUST(cuDevResourceGenerateDesc(&description, part, 1) || cuGreenCtxCreate(&green, description, 0, 1));
    MUST(cuCtxFromGreenCtx(as_context, green) || cuGreenCtxStreamCreate(stream, green, 1, 0));
    return green;
}

static int is_allocated(Address address) { return !cuPointerGetAttribute(&(uint64_t){0}, 2, address); }

static void green_contexts(void) {
    Handle context, sibling, stream, sibling_stream, primary_stream = new_stream();
    Handle green = create_green(&context, &stream), second = create_green(&sibling, &sibling_stream);
    Address in_primary = allocate(BULK), in_green[5];
    MUST(cuCtxSetCurrent(context));
    for (int i = 0; i < 5; i++) in_green[i] = allocate(BULK);
    topic = "in a green context";
    show_attribute("an allocation", CONTEXT, in_green[0]);
    WAITS(stream, cuMemFree_v2(in_green[0]));
    WAITS(sibling_stream, cuMemFree_v2(in_green[1]));
    WAITS(primary_stream, cuMemFree_v2(in_green[2]));
    topic = "in its primary context";
    MUST(cuCtxSetCurrent(primary));
    WAITS(stream, cuMemFree_v2(in_primary));
    MUST(cuStreamDestroy_v2(stream) || cuStreamDestroy_v2(sibling_stream) || cuGreenCtxDestroy(green) || cuGreenCtxDestroy(second));
    topic = "after its end";
    show_attribute("an allocation", CONTEXT, in_green[3]);
    SHOW(cuMemsetD8_v2(in_green[3], 0, BULK));
    SHOW(cuMemFree_v2(in_green[3]));
    topic = "after a reset";
    MUST(cuDevicePrimaryCtxReset_v2(0) || cuDevicePrimaryCtxRelease_v2(0));
    SHOW(is_allocated(in_green[4]));
    topic = "as the last user of the primary context";
    green = create_green(&context, &stream);
    MUST(cuCtxSetCurrent(context));
    Address last = allocate(BULK);
    MUST(cuStreamDestroy_v2(stream) || cuCtxSetCurrent(NULL) || cuGreenCtxDestroy(green));
    SHOW(is_allocated(last));
}

static void open_with_flags(IpcHandle handle) {
    static const char *topics[] = {"opened with flags 0", "opened with flags 1", "opened with flags 2", "opened with flags 3"};
    Address address;
    int devices;
    Handle peer = NULL;
    MUST(cuDeviceGetCount(&devices));
    if (devices > 1) peer = use_device(1), MUST(cuCtxEnablePeerAccess(primary, 0) || cuCtxSetCurrent(primary));
    for (unsigned flags = 0; flags < 4; flags++) {
        int result = cuIpcOpenMemHandle_v2(&address, handle, flags);
        topic = topics[flags];
        SHOW(result);
        if (result) continue;
        show_attribute("it", SYNC_MEMOPS, address), show_attribute("it", 15, address), show_attribute("it", DECOMPRESS, address);
        WAITS(NULL, cuMemsetD8_v2(address, 0, 64));
        if (peer) {
            MUST(cuCtxSetCurrent(peer));
            SHOW(increment(load_increment(), address, NULL) ?: cuCtxSynchronize());
        }
        MUST(cuCtxSetCurrent(primary) || cuIpcCloseMemHandle(address));
    }
}

static void start(void) {
    primary = use_device(0);
    flags = pinned_word(&flags_address);
}

static void ipc(void) {
    int line[2], status;
    IpcHandle handle;
    MUST(pipe(line));
    if (!fork()) {
        MUST(close(line[1]) || read(line[0], &handle, sizeof handle) != sizeof handle);
        start(), open_with_flags(handle), exit(0);
    }
    start();
    Address shared = allocate(BULK);
    topic = "exported";
    SHOW(cuIpcGetMemHandle(&handle, shared));
    show_attribute("it", SYNC_MEMOPS, shared);
    WAITS(NULL, cuMemsetD8_v2(shared, 0, 64));
    MUST(write(line[1], &handle, sizeof handle) != sizeof handle || wait(&status) < 0 || status);
}

/* In a chain of three devices the middle one opens memory of the last, and has the first as a peer. */
static void ipc_in_a_chain(void) {
    int line[2], status;
    IpcHandle handle;
    Address address;
    topic = "in a chain";
    MUST(pipe(line));
    if (!fork()) {
        MUST(close(line[1]) || read(line[0], &handle, sizeof handle) != sizeof handle);
        Handle opener = use_device(1), peer = use_device(0);
        MUST(cuCtxEnablePeerAccess(opener, 0) || cuCtxSetCurrent(opener));
        SHOW(cuIpcOpenMemHandle_v2(&address, handle, 1));
        SHOW(increment(load_increment(), address, NULL) ?: cuCtxSynchronize());
        MUST(cuCtxSetCurrent(peer));
        SHOW(cuCtxDisablePeerAccess(opener) ?: cuCtxEnablePeerAccess(opener, 0));
        exit(0);
    }
    use_device(2);
    MUST(cuIpcGetMemHandle(&handle, allocate(BULK)));
    MUST(write(line[1], &handle, sizeof handle) != sizeof handle || wait(&status) < 0 || status);
}

static int create(int handle_types, int usage, Address *address) {
    uint64_t handle;
    Properties properties = device_memory(0);
    properties.handle_types = handle_types, properties.flags[2] = usage;
    int result = cuMemCreate(&handle, 4 * MIB, &properties, 0);
    *address = result ? 0 : map_anywhere(handle, 4 * MIB, 0);
    return result;
}

static int device_says(int which) {
    int value = -1;
    return cuDeviceGetAttribute(&value, which, 0) ? -1 : value;
}

static void abilities(void) {
    Address address;
    uint64_t object;
    topic = "decompression";
    show_attribute("a large allocation", DECOMPRESS, allocate(BULK));
    show_attribute("a small allocation", DECOMPRESS, allocate(4096));
    SHOW(create(0, 0, &address));
    show_attribute("plain VMM memory", DECOMPRESS, address), show_attribute("plain VMM memory", SYNC_MEMOPS, address);
    SHOW(create(0, 2, &address));
    show_attribute("VMM memory that asks for it", DECOMPRESS, address);
    topic = "fabric";
    SHOW(device_says(128));
    SHOW(create(FABRIC, 0, &address));
    show_attribute("such memory", 14, address);
    topic = "multicast";
    SHOW(device_says(132));
    SHOW(cuMulticastCreate(&object, &(MulticastProperties){2, 512 * MIB, 1}));
}

int main(int count, char **words) {
    setlinebuf(stdout);
    MUST(count != 2);
    if (!strcmp(words[1], "ipc")) return ipc(), 0;
    if (!strcmp(words[1], "chain")) return ipc_in_a_chain(), 0;
    start();
    if (!strcmp(words[1], "memops")) memops();
    else if (!strcmp(words[1], "green")) green_contexts();
    else abilities();
}
