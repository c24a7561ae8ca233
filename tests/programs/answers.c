/* Asks the driver things that gpunap's hooks could get wrong, and prints each answer as "topic / question: answer".
 * Nothing printed depends on addresses or timing, so two runs must agree. The argument chooses the topics. */
#include "driver.h"

#include <dirent.h>
#include <sys/wait.h>

static char topic[96];
static Handle primary;

#define TOPIC(...) snprintf(topic, sizeof topic, __VA_ARGS__)
#define SHOW(value) printf("%s / %s (line %d): %ld\n", topic, #value, __LINE__, (long)(value))
#define COUNT(list) (sizeof list / sizeof *list)

enum { BULK = 3 * MIB + 5, GLOBAL = 0, THREAD_LOCAL = 1, RELAXED = 2, SYNC_MEMOPS = 6, BUFFER_ID = 7 };

static Address allocate(size_t size) {
    Address address;
    MUST(cuMemAlloc_v2(&address, size));
    return address;
}

static int range_of(Address address) { return cuMemGetAddressRange_v2(&(Address){0}, &(size_t){0}, address); }

static Handle current(void) {
    Handle context;
    MUST(cuCtxGetCurrent(&context));
    return context;
}

/* Every place starts out as UNTOUCHED, so that the width of a write shows. */
#define UNTOUCHED 0xaaaaaaaaaaaaaaaa
static int attributes[] = {1, 2, 3, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19};

static void show_attribute(const char *call, int which, int result, uint64_t value, Address base) {
    printf("%s / %s %d: %d ", topic, call, which, result);
    if (value == (uint64_t)primary) puts("the context");
    else if (value - base < 64 * MIB) printf("base + %lu\n", value - base);
    else printf("%#lx\n", value);
}

static void ask_about(Address base, size_t offset) {
    Address start = 0;
    size_t size = 0;
    uint64_t values[COUNT(attributes)];
    void *places[COUNT(attributes)];
    SHOW(cuMemGetAddressRange_v2(&start, &size, base + offset));
    SHOW(start == base);
    SHOW(size);
    for (size_t i = 0; i < COUNT(attributes); i++) {
        values[i] = UNTOUCHED;
        int result = cuPointerGetAttribute(&values[i], attributes[i], base + offset);
        show_attribute("attribute", attributes[i], result, values[i], base);
        values[i] = UNTOUCHED, places[i] = &values[i];
    }
    int result = cuPointerGetAttributes(COUNT(attributes), attributes, places, base + offset);
    for (size_t i = 0; i < COUNT(attributes); i++) show_attribute("in a list", attributes[i], result, values[i], base);
}

static void addresses(void) {
    const size_t sizes[] = {MIB + 1, 4 * MIB, 5 * MIB + 513};
    uint64_t ids[COUNT(sizes)] = {0};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        Address base = allocate(sizes[i]);
        TOPIC("last byte of %zu", sizes[i]);
        ask_about(base, sizes[i] - 1);
        SHOW(base % 512);
        SHOW(cuMemGetAddressRange_v2(NULL, NULL, base));
        SHOW(cuPointerGetAttribute(&ids[i], BUFFER_ID, base));
        SHOW(i > 0 && ids[i] == ids[i - 1]);
        SHOW(cuPointerGetAttribute(NULL, 2, base));
        SHOW(cuPointerGetAttribute(&(uint64_t){0}, 999, base));
        for (int wanted = 1, found; wanted >= 0; wanted--) {
            TOPIC("SYNC_MEMOPS %d for %zu", wanted, sizes[i]);
            SHOW(cuPointerSetAttribute(&wanted, SYNC_MEMOPS, base + 1));
            SHOW((found = 0, cuPointerGetAttribute(&found, SYNC_MEMOPS, base), found));
        }
        if (i == 2) {
            TOPIC("beyond %zu", sizes[i]);
            ask_about(base, sizes[i] + 4096);
            SHOW(cuPointerSetAttribute(&(int){1}, SYNC_MEMOPS, base + sizes[i] + 4096));
        }
        MUST(cuMemFree_v2(base));
    }
}

static void *open_latch_later(void *latch) {
    usleep(300000);
    *(volatile uint32_t *)latch = 1;
    return NULL;
}

static void frees(void) {
    Address address = 1, word;
    TOPIC("odd requests");
    SHOW(cuMemAlloc_v2(&address, 0));
    SHOW(cuMemAlloc_v2(NULL, BULK));
    SHOW(cuMemAlloc_v2(&address, 1ul << 42));
    SHOW(cuMemAlloc_v2(&address, SIZE_MAX));
    SHOW(cuMemAlloc_v2(&address, SIZE_MAX - 3 * MIB));
    SHOW(address);

    TOPIC("bad frees");
    address = allocate(BULK);
    SHOW(cuMemFree_v2(0));
    SHOW(cuMemFree_v2(4096));
    SHOW(cuMemFree_v2(address + 512));
    SHOW(cuMemFree_v2(address + BULK + 4096));
    SHOW(cuMemFreeHost((void *)address));
    SHOW(cuMemsetD8_v2(address, 1, BULK));
    SHOW(cuMemFree_v2(address));
    SHOW(cuMemFree_v2(address));
    SHOW(range_of(address));
    SHOW(cuMemsetD8_v2(address, 1, 16));
    SHOW(cuCtxSynchronize());

    for (int async = 0; async < 2; async++) {
        TOPIC("%s behind unfinished work", async ? "cuMemFreeAsync" : "cuMemFree");
        volatile uint32_t *latch = pinned_word(&word);
        Handle stream = new_stream();
        pthread_t thread;
        address = allocate(BULK);
        MUST(cuMemsetD32Async(address, 6, 1024, stream));
        MUST(cuStreamWaitValue32_v2(stream, word, 1, 0));
        MUST(cuMemsetD32Async(address, 7, 1024, stream));
        MUST(cuMemcpyDtoHAsync_v2((void *)(latch + 1), address, 4, stream));
        pthread_create(&thread, NULL, open_latch_later, (void *)latch);
        SHOW(async ? cuMemFreeAsync(address, stream) : cuMemFree_v2(address));
        if (!async) SHOW(latch[0] + latch[1]);
        pthread_join(thread, NULL);
        SHOW(cuStreamSynchronize(stream));
        SHOW(latch[1]);
    }
}

static void pitches(void) {
    const size_t shapes[][3] = {{1000, 10, 4}, {1001, 3000, 4}, {4096, 1024, 16}, {70001, 33, 8}, {1, 5000, 4},
                                {4096, 1024, 3}, {0, 5000, 4}, {4096, 0, 4}, {1ul << 30, 1ul << 40, 4}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        Address address = 0;
        size_t pitch = 0, size = 0;
        TOPIC("pitch for %zu x %zu of %zu", shapes[i][0], shapes[i][1], shapes[i][2]);
        SHOW(cuMemAllocPitch_v2(&address, &pitch, shapes[i][0], shapes[i][1], shapes[i][2]));
        SHOW(pitch);
        SHOW((cuMemGetAddressRange_v2(&(Address){0}, &size, address), size));
        SHOW(cuMemFree_v2(address));
    }
}

static void mappings(void) {
    Properties properties = device_memory(0), told;
    uint64_t handle, other, flags = 9;
    Address address, plain = allocate(4 * MIB);
    TOPIC("VMM");
    SHOW(cuMemCreate(&handle, 0, &properties, 0));
    SHOW(cuMemCreate(&handle, MIB, &properties, 0));
    SHOW(cuMemCreate(&handle, 2 * MIB, &properties, 1));
    SHOW(cuMemCreate(&handle, 1ul << 42, &properties, 0));
    MUST(cuMemCreate(&handle, 4 * MIB, &properties, 0));
    MUST(cuMemAddressReserve(&address, 8 * MIB, 0, 0, 0));
    SHOW(cuMemMap(address, 8 * MIB, 0, handle, 0));
    SHOW(cuMemMap(address, 4 * MIB, 0, handle, 0));
    SHOW(cuMemMap(address, 4 * MIB, 0, handle, 0));
    SHOW((cuMemGetAccess(&flags, &properties.location, address), flags));
    SHOW(cuMemSetAccess(address, 4 * MIB, &(Access){properties.location, 3}, 1));
    ask_about(address, 100);
    SHOW(cuMemGetAllocationPropertiesFromHandle(&told, handle));
    SHOW(told.handle_types);
    SHOW(told.flags[1]);
    SHOW(cuMemExportToShareableHandle(&(int){0}, handle, 1, 0));
    SHOW(cuIpcGetMemHandle(&(IpcHandle){0}, address));
    SHOW(cuMemRelease(handle));
    SHOW(cuMemsetD8_v2(address, 1, 4 * MIB));
    SHOW(cuCtxSynchronize());
    SHOW(cuMemUnmap(address, 4 * MIB));
    SHOW(cuMemAddressFree(address, 8 * MIB));

    TOPIC("VMM calls on plain memory");
    SHOW(cuMemRetainAllocationHandle(&other, plain));
    SHOW(cuMemSetAccess(plain, 4 * MIB, &(Access){properties.location, 3}, 1));
    SHOW(cuMemUnmap(plain, 4 * MIB));
    SHOW(cuMemAddressFree(plain, 4 * MIB));
    SHOW(cuMemsetD8_v2(plain, 1, 4 * MIB));
    SHOW(cuMemFree_v2(plain));
}

static Address victim;

static void *act_in_capture(void *action) {
    Address address;
    MUST(cuCtxSetCurrent(primary));
    if (action == 0) SHOW(cuMemAlloc_v2(&address, BULK));
    if (action != 0) SHOW(cuMemFree_v2(victim));
    return NULL;
}

static void captures(void) {
    const char *const actors[] = {"the same thread", "the same thread, relaxed", "another thread"};
    Handle kernel = load_increment(), graph;
    Address words = allocate(BULK);
    for (int mode = GLOBAL; mode <= RELAXED; mode++)
        for (int actor = 0; actor < 3; actor++)
            for (long action = 0; action < 2; action++) {
                TOPIC("capture mode %d, %s by %s", mode, action ? "free" : "allocation", actors[actor]);
                Handle stream = new_stream();
                int own_mode = actor == 1 ? RELAXED : GLOBAL, status = -1;
                pthread_t thread;
                victim = allocate(BULK);
                MUST(cuStreamBeginCapture_v2(stream, mode));
                MUST(increment(kernel, words, stream));
                MUST(cuThreadExchangeStreamCaptureMode(&own_mode));
                if (actor < 2) act_in_capture((void *)action);
                if (actor == 2) pthread_create(&thread, NULL, act_in_capture, (void *)action), pthread_join(thread, NULL);
                SHOW((cuThreadExchangeStreamCaptureMode(&own_mode), own_mode));
                SHOW((cuStreamIsCapturing(stream, &status), status));
                SHOW(cuStreamEndCapture(stream, &graph));
                SHOW(cuMemFree_v2(victim));
            }

    TOPIC("freeing twice in a relaxed capture");
    Handle stream = new_stream();
    MUST(cuStreamBeginCapture_v2(stream, RELAXED));
    SHOW(cuMemFree_v2(words));
    SHOW(cuMemFree_v2(words));
    SHOW(cuStreamEndCapture(stream, &graph));

    TOPIC("cuMemFreeAsync in a capture");
    words = allocate(BULK);
    MUST(cuStreamBeginCapture_v2(stream, GLOBAL));
    SHOW(cuMemFreeAsync(words, stream));
    SHOW(cuStreamEndCapture(stream, &graph));
    SHOW(cuMemFree_v2(words));
}

static void peers(void) {
    int devices;
    uint32_t word = 0;
    Handle peer;
    Address before = allocate(BULK);
    TOPIC("peer access");
    MUST(cuMemsetD32_v2(before, 10, WORDS) || cuCtxSynchronize() || cuDeviceGetCount(&devices));
    MUST(cuCtxCreate_v2(&peer, 0, devices > 1));
    SHOW(cuCtxDisablePeerAccess(primary));
    SHOW(cuCtxEnablePeerAccess(primary, 1));
    int refusal = cuCtxEnablePeerAccess(primary, 0);
    SHOW(refusal);
    SHOW(cuCtxEnablePeerAccess(primary, 0));
    MUST(cuCtxPushCurrent_v2(primary));
    Address after = allocate(BULK);
    MUST(cuMemsetD32_v2(after, 20, WORDS) || cuCtxSynchronize() || cuCtxPopCurrent_v2(&(Handle){0}));
    if (!refusal) {
        Handle kernel = load_increment();
        SHOW(increment(kernel, before, NULL) || increment(kernel, after, NULL) || cuCtxSynchronize());
    }
    SHOW(cuCtxDisablePeerAccess(primary));
    Address own = allocate(BULK);
    SHOW(cuMemcpyPeer(own, peer, before, primary, BULK));
    SHOW((cuMemcpyDtoH_v2(&word, own, 4), word));
    SHOW(cuMemcpyPeer(own, peer, after, primary, BULK));
    SHOW((cuMemcpyDtoH_v2(&word, own, 4), word));
    SHOW(cuMemFree_v2(before));
    SHOW(current() == peer);

    TOPIC("destroying a context");
    SHOW(cuCtxDestroy_v2(peer));
    SHOW(current() == primary);
    SHOW(range_of(own));
    SHOW(cuMemFree_v2(own));
    SHOW(range_of(after));
    SHOW(cuMemFree_v2(after));
}

static void contexts(void) {
    Address address = allocate(BULK), other;
    int active;
    TOPIC("no current context");
    MUST(cuCtxSetCurrent(NULL));
    SHOW(cuMemAlloc_v2(&other, BULK));
    SHOW(cuMemAllocPitch_v2(&other, &(size_t){0}, 4096, 1024, 4));
    ask_about(address, 0);
    SHOW(cuMemFree_v2(address));
    SHOW(current() == NULL);
    MUST(cuCtxSetCurrent(primary));
    SHOW(cuMemFree_v2(address));

    TOPIC("a release that is not the last");
    address = allocate(BULK);
    use_device(0);
    SHOW(cuDevicePrimaryCtxRelease_v2(0));
    SHOW(range_of(address));

    TOPIC("reset");
    SHOW(cuDevicePrimaryCtxReset_v2(0));
    SHOW((cuDevicePrimaryCtxGetState(0, &(unsigned){0}, &active), active));
    SHOW(cuMemAlloc_v2(&other, BULK));
    SHOW(cuMemFree_v2(address));
    primary = use_device(0);
    SHOW(range_of(address));
    SHOW(cuMemFree_v2(address));
    SHOW(cuMemsetD8_v2(allocate(BULK), 1, BULK) || cuCtxSynchronize());
}

/* Memory must be free again however it is given back. Other users of the GPU would spoil this. */
static void exhaustion(void) {
    size_t free_bytes, total;
    Address most, more;
    Handle context;
    MUST(cuMemGetInfo_v2(&free_bytes, &total));
    size_t size = free_bytes / 10 * 6;
    TOPIC("out of memory");
    SHOW(cuMemAlloc_v2(&most, size));
    SHOW(cuMemAlloc_v2(&more, size));
    SHOW(cuMemsetD8_v2(most, 1, 4096) || cuCtxSynchronize());
    SHOW(cuMemFree_v2(most));
    MUST(cuCtxCreate_v2(&context, 0, 0));
    SHOW(cuMemAlloc_v2(&most, size));
    SHOW(cuCtxDestroy_v2(context));
    SHOW(cuMemAlloc_v2(&most, size));
    SHOW(cuDevicePrimaryCtxReset_v2(0));
    use_device(0);
    SHOW(cuMemAlloc_v2(&most, size));
}

static void fault(void) {
    Address address = allocate(BULK), other;
    TOPIC("after a kernel's fault");
    SHOW(increment(load_increment(), 4096, NULL));
    SHOW(cuCtxSynchronize());
    SHOW(cuMemAlloc_v2(&other, BULK));
    SHOW(cuMemFree_v2(address));
    SHOW(cuDevicePrimaryCtxReset_v2(0));
    use_device(0);
    SHOW(cuMemAlloc_v2(&other, BULK));
}

static void fork_and_exec(char *program) {
    Address address = allocate(BULK), other;
    uint32_t word = 0;
    int status;
    MUST(cuMemsetD32_v2(address, 5, WORDS) || cuCtxSynchronize());
    TOPIC("fork");
    if (fork() == 0) {
        SHOW(cuMemAlloc_v2(&other, BULK));
        SHOW(cuMemFree_v2(address));
        SHOW(cuInit(0));
        exit(3);
    }
    SHOW((wait(&status), status));
    SHOW(wait(NULL));
    SHOW(system("exit 4"));
    SHOW((cuMemcpyDtoH_v2(&word, address, 4), word));
    execl(program, program, "after-exec", NULL);
    MUST(1);
}

static void free_at_exit(void) { SHOW(cuMemFree_v2(victim)); }

static void after_exec(void) {
    int descriptors = 0;
    TOPIC("after exec");
    for (DIR *folder = opendir("/proc/self/fd"); readdir(folder);) descriptors++;
    SHOW(descriptors);
    use_device(0);
    victim = allocate(BULK);
    atexit(free_at_exit);
    SHOW(cuMemcpyHtoD_v2(victim, "data", 4));
    TOPIC("exit with live buffers and queued work");
    SHOW(cuMemsetD32Async(allocate(BULK), 1, MIB / 2, new_stream()));
}

#define ASKED(name) !strcmp(argv[argc - 1], name)

int main(int argc, char **argv) {
    setlinebuf(stdout);
    if (ASKED("after-exec")) return after_exec(), 0;
    TOPIC("before cuInit");
    SHOW(cuMemAlloc_v2(&victim, BULK));
    SHOW(cuMemFree_v2(4096));
    primary = use_device(0);
    if (ASKED("memory")) addresses(), frees(), pitches(), mappings();
    else if (ASKED("captures")) captures();
    else if (ASKED("contexts")) peers(), contexts();
    else if (ASKED("exhaustion")) exhaustion();
    else if (ASKED("fault")) fault();
    else if (ASKED("processes")) fork_and_exec(argv[0]);
    else return 2;
}
