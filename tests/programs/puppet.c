/* A CUDA program that does what each line on stdin says, and answers with one line: "ok", perhaps with a value, or
 * what is wrong. It keeps a host mirror of every buffer, so `verify` compares every byte. B is a buffer's number.
 *
 *   device N                       later buffers go to this device
 *   alloc|vmm|pool|managed B SIZE  allocates in that way, and fills with random bytes; answers with the address
 *   free B
 *   fill B OFFSET SIZE SEED        writes random bytes, or zeros for seed 0
 *   assume B OFFSET SIZE SEED      the same in the mirror only
 *   weights B OFFSET SIZE SEED     writes bf16 numbers whose exponents cluster, with any bit pattern now and then
 *   flip B OFFSET MASK             changes those bits of one byte
 *   swap B OFFSET OFFSET SIZE
 *   launch B                       has a kernel change the buffer's first words, and does not wait for it
 *   learn-to-sneak, sneak B        the same past gpunap's gate, as through one of the driver's private tables
 *   record B, replay B             the same launch through a graph
 *   verify, sync                   the latter answers with the driver's result
 *   unmap B, map B, remap B, handle B    for VMM: see the functions below
 *   export B, open B SIZE HANDLE   CUDA IPC; `free` closes
 *   dma-buf B                      exports it as for a network card
 *   shareable-pool                 later `pool` buffers come from one that is shared; `export` exports those too
 *   dead B OFFSET SIZE, withdraw   gpunap.h; they answer with its result
 *   churn THREADS, rounds, calm    threads that allocate, launch, check and free; the fewest rounds that one has made
 *   rank N PAUSE_US FILE           a thread whose GPU work waits for that of rank 1 - N, step by step
 *   block, unblock                 queues GPU work that does not end until then
 *   capture, end-capture
 *   hog, unhog                     takes all free GPU memory
 *   catch-term                     handles TERM, by doing nothing
 *   dlopen PATH                    loads a library, in a thread of its own
 *   stack [BYTES]                  sets the stack limit, and answers with it
 */
#include "driver.h"
#include "gpunap.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { BUFFERS = 256, THREADS = 8, DEVICES = 4, HOGS = 1024 };
enum Kind { PLAIN, VMM, POOL, MANAGED, OPENED };

static struct Buffer {
    enum Kind kind;
    int device, mapped;
    Address address;
    size_t size;
    uint64_t handle;
    unsigned char *mirror;
} buffers[BUFFERS];

static struct { Handle context, kernel, stream; } devices[DEVICES];
static int device;
static Handle pool;
static char answer[256];

#define SAY(...) snprintf(answer, sizeof answer, __VA_ARGS__)

static uint64_t next_random(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static void enter(int number) {
    if (!devices[number].context) {
        devices[number].context = use_device(number);
        devices[number].kernel = load_increment();
        devices[number].stream = new_stream();
    }
    MUST(cuCtxSetCurrent(devices[number].context));
}

static void assume(struct Buffer *buffer, size_t offset, size_t size, uint64_t seed) {
    uint64_t state = seed << 32;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = seed ? next_random(&state) : 0;
        memcpy(buffer->mirror + offset + at, &word, size - at < 8 ? size - at : 8);
    }
}

static void assume_weights(struct Buffer *buffer, size_t offset, size_t size, uint64_t seed) {
    uint64_t state = seed << 32;
    for (size_t at = 0; at + 2 <= size; at += 2) {
        uint64_t random = next_random(&state);
        uint16_t value = random >> 56 ? (random & 0x807f) | (122 - __builtin_ctzll(random >> 16)) << 7 : random;
        memcpy(buffer->mirror + offset + at, &value, 2);
    }
}

static void upload(struct Buffer *buffer, size_t offset, size_t size) {
    MUST(cuStreamSynchronize(devices[buffer->device].stream));
    MUST(cuMemcpyHtoD_v2(buffer->address + offset, buffer->mirror + offset, size));
    MUST(cuStreamSynchronize(NULL));
}

static void create_and_map(struct Buffer *buffer) {
    Properties properties = device_memory(buffer->device);
    MUST(cuMemCreate(&buffer->handle, buffer->size, &properties, 0));
    MUST(map_writable(buffer->address, buffer->size, buffer->handle, buffer->device));
}

static void allocate(struct Buffer *buffer, enum Kind kind, size_t size, const char *hex) {
    static uint64_t seed = 1 << 30;
    enter(device);
    *buffer = (struct Buffer){.kind = kind, .device = device, .mapped = 1, .size = size, .mirror = malloc(size)};
    if (kind == PLAIN) MUST(cuMemAlloc_v2(&buffer->address, size));
    if (kind == POOL && pool) MUST(cuMemAllocFromPoolAsync(&buffer->address, size, pool, devices[device].stream));
    if (kind == POOL && !pool) MUST(cuMemAllocAsync(&buffer->address, size, devices[device].stream));
    if (kind == MANAGED) MUST(cuMemAllocManaged(&buffer->address, size, 1));
    if (kind == VMM) {
        MUST(cuMemAddressReserve(&buffer->address, size, 0, 0, 0));
        create_and_map(buffer);
    }
    if (kind == OPENED) {
        IpcHandle handle;
        for (int i = 0; i < 64; i++) sscanf(hex + 2 * i, "%2hhx", &handle.bytes[i]);
        MUST(cuIpcOpenMemHandle_v2(&buffer->address, handle, 1));
    } else {
        assume(buffer, 0, size, seed++);
        upload(buffer, 0, size);
    }
    SAY("ok %lu", buffer->address);
}

static void unmap(struct Buffer *buffer) {
    MUST(cuCtxSynchronize());
    if (buffer->mapped) MUST(cuMemUnmap(buffer->address, buffer->size));
    buffer->mapped = 0;
}

static void release(struct Buffer *buffer) {
    if (buffer->kind == VMM) {
        unmap(buffer);
        MUST(cuMemRelease(buffer->handle));
        MUST(cuMemAddressFree(buffer->address, buffer->size));
    } else if (buffer->kind == POOL) {
        MUST(cuMemFreeAsync(buffer->address, devices[buffer->device].stream));
    } else {
        MUST(buffer->kind == OPENED ? cuIpcCloseMemHandle(buffer->address) : cuMemFree_v2(buffer->address));
    }
    free(buffer->mirror);
    *buffer = (struct Buffer){0};
}

/* New physical memory at the old addresses. The mirror takes whatever that holds. */
static void remap(struct Buffer *buffer) {
    unmap(buffer);
    MUST(cuMemRelease(buffer->handle));
    create_and_map(buffer);
    buffer->mapped = 1;
    MUST(cuMemcpyDtoH_v2(buffer->mirror, buffer->address, buffer->size));
}

static void compare(struct Buffer *buffer, Address address) {
    unsigned char *found = malloc(buffer->size);
    MUST(cuCtxSynchronize());
    MUST(cuMemcpyDtoH_v2(found, address, buffer->size));
    if (memcmp(found, buffer->mirror, buffer->size)) {
        size_t wrong = 0, first = 0;
        for (size_t at = buffer->size; at--;)
            if (found[at] != buffer->mirror[at]) wrong++, first = at;
        SAY("buffer %td of %zu bytes has %zu wrong, the first at %zu: %#x for %#x", buffer - buffers, buffer->size, wrong,
            first, found[first], buffer->mirror[first]);
    }
    free(found);
}

/* Uses the handle that cuMemCreate gave in every way, and compares what it maps to. */
static void use_handle(struct Buffer *buffer) {
    Properties properties, asked = device_memory(buffer->device);
    uint64_t retained;
    Address alias;
    MUST(cuMemGetAllocationPropertiesFromHandle(&properties, buffer->handle));
    MUST(properties.handle_types != asked.handle_types || properties.location.id != asked.location.id);
    MUST(cuMemAddressReserve(&alias, buffer->size, 0, 0, 0));
    MUST(map_writable(alias, buffer->size, buffer->handle, buffer->device));
    MUST(cuMemRetainAllocationHandle(&retained, alias));
    MUST(retained != buffer->handle);
    MUST(cuMemRelease(retained));
    compare(buffer, alias);
    MUST(cuMemUnmap(alias, buffer->size));
    MUST(cuMemAddressFree(alias, buffer->size));
}

static void increment_mirror(struct Buffer *buffer) {
    for (int i = 0; i < WORDS; i++) ((uint32_t *)buffer->mirror)[i]++;
}

static pthread_t threads[THREADS];
static atomic_ulong rounds[THREADS];
static atomic_int calm;
static int running;

static void expect_words(Address address, uint32_t value) {
    uint32_t words[WORDS];
    MUST(cuMemcpyDtoH_v2(words, address, sizeof words));
    for (int i = 0; i < WORDS; i++) MUST(words[i] != value);
}

/* Each allocation lives from one round to the next, and one counter lives throughout. */
static void *churn(void *number) {
    uint64_t state = (uintptr_t)number;
    Address counter, held = 0;
    uint32_t round = 0;
    enter(0);
    Handle stream = new_stream();
    MUST(cuMemAlloc_v2(&counter, state < 2 ? 4096 : 2 * MIB));
    MUST(cuMemsetD32Async(counter, 0, WORDS, stream));
    for (; !calm; rounds[(uintptr_t)number] = ++round) {
        if (round) {
            MUST(cuStreamSynchronize(stream));
            expect_words(held, round);
            expect_words(counter, round);
            MUST(cuMemFree_v2(held));
        }
        MUST(cuMemAlloc_v2(&held, 4096 + next_random(&state) % (2 * MIB)));
        MUST(cuMemsetD32Async(held, round, WORDS, stream));
        MUST(increment(devices[0].kernel, held, stream));
        MUST(increment(devices[0].kernel, counter, stream));
        usleep(next_random(&state) % 12000);
    }
    if (held) MUST(cuMemFree_v2(held));
    MUST(cuMemFree_v2(counter));
    MUST(cuStreamDestroy_v2(stream));
    return NULL;
}

static struct { uint64_t number, pause; char file[256]; } rank;

/* A collective, as between the ranks of a trainer. */
static void *exchange(void *unused) {
    Address steps;
    enter(0);
    Handle stream = new_stream();
    void *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(rank.file, O_RDWR), 0);
    MUST(cuMemHostRegister_v2(shared, 4096, 2 /* mapped */));
    MUST(cuMemHostGetDevicePointer_v2(&steps, shared, 0));
    for (uint32_t step = 1; !calm; rounds[0] = step++) {
        usleep(rank.pause);
        MUST(cuStreamWriteValue32_v2(stream, steps + 64 * rank.number, step, 0));
        MUST(cuStreamWaitValue32_v2(stream, steps + 64 * (1 - rank.number), step, 0 /* at least */));
        MUST(cuStreamSynchronize(stream));
    }
    ((volatile uint32_t *)shared)[16 * rank.number] = 1 << 30;
    return unused;
}

static Address hogs[HOGS];
static int hog_count;

static void hog(void) {
    size_t free_bytes, total;
    for (size_t size = 16384 * MIB; size >= MIB / 2; size /= 2)
        for (; hog_count < HOGS && !cuMemAlloc_v2(&hogs[hog_count], size); hog_count++)
            MUST(cuMemsetD8_v2(hogs[hog_count], 0, size));
    MUST(cuCtxSynchronize());
    MUST(cuMemGetInfo_v2(&free_bytes, &total));
    SAY("ok %zu", free_bytes);
}

#define IS(word) !strcmp(name, word)

static void do_nothing(int number) { (void)number; }

static void *load_library(void *path) { return dlopen(path, RTLD_NOW); }

/* The commands that name no buffer. Returns whether it was one. */
static int obey_plain(const char *name, uint64_t a, uint64_t b, const char *text) {
    static volatile uint32_t *latch;
    static Handle side_stream;
    Handle graph;
    Address address;
    size_t limit;
    enter(IS("device") ? device = a : device);
    if (IS("verify")) {
        for (struct Buffer *each = buffers; each < buffers + BUFFERS; each++)
            if (each->mapped) enter(each->device), compare(each, each->address);
    } else if (IS("catch-term")) {
        signal(SIGTERM, do_nothing);
    } else if (IS("dlopen")) {
        pthread_create(&threads[running++], NULL, load_library, strdup(text));
    } else if (IS("sync")) {
        SAY("ok %d", cuCtxSynchronize());
    } else if (IS("withdraw")) {
        SAY("ok %d", gpunap_withdraw_dead());
    } else if (IS("churn")) {
        for (calm = 0; (uint64_t)running < a; running++) pthread_create(&threads[running], NULL, churn, (void *)(long)running);
    } else if (IS("rank")) {
        rank.number = a, rank.pause = b, strcpy(rank.file, text);
        pthread_create(&threads[running++], NULL, exchange, NULL);
    } else if (IS("calm")) {
        for (calm = 1; running; rounds[running] = 0) pthread_join(threads[--running], NULL);
    } else if (IS("block")) {
        latch = pinned_word(&address);
        MUST(cuStreamWaitValue32_v2(side_stream = new_stream(), address, 1, 0));
    } else if (IS("unblock")) {
        *latch = 1;
        MUST(cuStreamSynchronize(side_stream));
    } else if (IS("capture")) {
        MUST(cuStreamBeginCapture_v2(side_stream = new_stream(), 0));
    } else if (IS("end-capture")) {
        MUST(cuStreamEndCapture(side_stream, &graph));
    } else if (IS("hog")) {
        hog();
    } else if (IS("unhog")) {
        while (hog_count) MUST(cuMemFree_v2(hogs[--hog_count]));
    } else if (IS("stack")) {
        if (a) MUST(cuCtxSetLimit(0, a));
        MUST(cuCtxGetLimit(&limit, 0));
        SAY("ok %zu", limit);
    } else {
        return IS("device");
    }
    return 1;
}

static void obey_on(struct Buffer *buffer, const char *name, uint64_t a, uint64_t b, uint64_t c, const char *text) {
    static Handle recorded;
    static const char *const ways[] = {"alloc", "vmm", "pool", "managed", "open"};
    for (enum Kind kind = PLAIN; kind <= OPENED; kind++)
        if (IS(ways[kind])) return allocate(buffer, kind, a, text);
    enter(buffer->device);
    Handle kernel = devices[buffer->device].kernel, stream = devices[buffer->device].stream, graph;
    if (IS("free")) {
        release(buffer);
    } else if (IS("fill") || IS("assume")) {
        assume(buffer, a, b, c);
        if (IS("fill")) upload(buffer, a, b);
    } else if (IS("weights")) {
        assume_weights(buffer, a, b, c);
        upload(buffer, a, b);
    } else if (IS("flip")) {
        buffer->mirror[a] ^= b;
        upload(buffer, a, 1);
    } else if (IS("swap")) {
        for (size_t i = 0; i < c; i++) {
            unsigned char byte = buffer->mirror[a + i];
            buffer->mirror[a + i] = buffer->mirror[b + i], buffer->mirror[b + i] = byte;
        }
        upload(buffer, a, c), upload(buffer, b, c);
    } else if (IS("launch") || IS("replay")) {
        MUST(IS("launch") ? increment(kernel, buffer->address, stream) : cuGraphLaunch(recorded, stream));
        increment_mirror(buffer);
    } else if (IS("record")) {
        MUST(cuStreamBeginCapture_v2(stream, 1 /* this thread only */));
        MUST(increment(kernel, buffer->address, stream));
        MUST(cuStreamEndCapture(stream, &graph));
        MUST(cuGraphInstantiateWithFlags(&recorded, graph, 0));
    } else if (IS("unmap")) {
        unmap(buffer);
    } else if (IS("map")) {
        MUST(map_writable(buffer->address, buffer->size, buffer->handle, buffer->device));
        buffer->mapped = 1;
    } else if (IS("remap")) {
        remap(buffer);
    } else if (IS("handle")) {
        use_handle(buffer);
    } else if (IS("export")) {
        IpcHandle handle;
        MUST((buffer->kind == POOL ? cuMemPoolExportPointer : cuIpcGetMemHandle)(&handle, buffer->address));
        answer[2] = ' ';
        for (int i = 0; i < 64; i++) sprintf(answer + 3 + 2 * i, "%02x", handle.bytes[i]);
    } else if (IS("shareable-pool")) {
        struct { Properties first; unsigned char rest[56]; } properties = {{1, 1, {1, device}}};
        int descriptor;
        MUST(cuMemPoolCreate(&pool, &properties));
        MUST(cuMemPoolExportToShareableHandle(&descriptor, pool, 1, 0));
    } else if (IS("dma-buf")) {
        int descriptor;
        MUST(cuMemGetHandleForAddressRange(&descriptor, buffer->address, buffer->size, 1, 0));
    } else if (IS("dead")) {
        SAY("ok %d", gpunap_declare_dead(buffer->address + a, b));
    } else {
        SAY("unknown command %s", name);
    }
}

/* The driver's own cuLaunchKernel. A look-up by symbol version finds glibc's dlsym, and not the preload's. */
static void *find_launch(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (dlsym(driver, "gpunap_simulated_driver")) return past_the_gate("cuLaunchKernel");
    void *(*plain_dlsym)(void *, const char *) = dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.2.5");
    return plain_dlsym(driver, "cuLaunchKernel");
}

int main(void) {
    char line[512], name[32];
    typeof(cuLaunchKernel) *launch_past_the_gate = NULL;
    setlinebuf(stdout);
    enter(0);
    printf("ready %d\n", getpid());
    while (fgets(line, sizeof line, stdin) && strcmp(line, "quit\n")) {
        uint64_t n[4] = {0};
        sscanf(line, "%31s %lu %lu %lu %lu", name, n, n + 1, n + 2, n + 3);
        line[strcspn(line, "\n")] = 0;
        const char *last = strrchr(line, ' ') ? strrchr(line, ' ') + 1 : "";
        SAY("ok");
        if (IS("rounds")) {
            /* No CUDA call, so that it answers while the process is suspended. */
            unsigned long fewest = rounds[0];
            for (int i = 1; i < running; i++) fewest = rounds[i] < fewest ? rounds[i] : fewest;
            SAY("ok %lu", fewest);
        } else if (IS("learn-to-sneak")) {
            launch_past_the_gate = find_launch();
        } else if (IS("sneak")) {
            struct Buffer *buffer = &buffers[n[0] % BUFFERS];
            Handle kernel = devices[buffer->device].kernel, stream = devices[buffer->device].stream;
            SAY("ok %d", launch_past_the_gate(kernel, 1, 1, 1, WORDS, 1, 1, 0, stream, (void *[]){&buffer->address}, NULL));
            increment_mirror(buffer);
        } else if (!obey_plain(name, n[0], n[1], last)) {
            obey_on(&buffers[n[0] % BUFFERS], name, n[1], n[2], n[3], last);
        }
        puts(answer);
    }
    obey_plain("calm", 0, 0, "");
}
