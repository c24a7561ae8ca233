/* A job of several ranks that uses the driver as NCCL does, on the simulator: ranks COUNT, linked to
 * card.c. Rank i has device i modulo their number. Round after round, each writes to the next one and runs a kernel
 * that waits for the one before; then each checks all its memory.
 *
 * Ranks on devices of their own write to imported memory. They use multicast if the devices have it, and register
 * buffers for RDMA unless NCCL_IB_DISABLE is 1. Ranks that share a device talk through registered host memory.
 *
 * The first process uses no CUDA, and answers each line on stdin with "ok VALUE", or with how a rank has failed.
 *   rounds      how many have been made       uses       "multicast" and "rdma" as they are used
 *   pids        the ranks'                    gpus       the last character of each rank's UUID
 *   late        in the next round, the ranks but the first start their kernels half a second late
 *   restore     before the next round, each rank has the driver checkpoint and restore it
 */
#include "driver.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

int cuCheckpointProcessLock(int, void *), cuCheckpointProcessCheckpoint(int, void *);
int cuCheckpointProcessRestore(int, void *), cuCheckpointProcessUnlock(int, void *), cuDeviceGetUuid_v2(char *, int);
void *ibv_reg_mr(void *, Address, size_t, int), *ibv_reg_dmabuf_mr(void *, uint64_t, size_t, Address, int, int);
volatile uint32_t *card_window(void);

enum { MOST = 16, SIZE = 2 * MIB, WEIGHTS = 4 * MIB, DATA = 4096, DESCRIPTOR = 1, LATE = 1, RESTORE };

static struct {
    uint32_t inboxes[MOST][2 * DATA / 4];
    pthread_barrier_t barrier;
    volatile int rounds, wish, order, kernel_error, has_multicast, has_rdma;
    char gpus[MOST + 1];
} *board;
static int count, rank, device, own_socket, hash;

static void meet(void) { pthread_barrier_wait(&board->barrier); }

static struct sockaddr_un address_of(int rank) {
    struct sockaddr_un place = {AF_UNIX};
    sprintf(place.sun_path + 1, "tmp/nccl-socket-%d-%x", rank, hash);
    return place;
}

/* Sends a descriptor to `to`, or receives one if that is null. */
static void pass(int own, int *descriptor, struct sockaddr_un *to) {
    struct { struct cmsghdr header; int descriptor; } rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}, *descriptor};
    struct msghdr message = {to, to ? sizeof *to : 0, &(struct iovec){&(char){0}, 1}, 1, &rights, sizeof rights};
    MUST((to ? sendmsg(own, &message, 0) : recvmsg(own, &message, 0)) != 1);
    *descriptor = rights.descriptor;
}

static void send_handle(uint64_t handle, int to) {
    int descriptor;
    struct sockaddr_un place = address_of(to);
    MUST(cuMemExportToShareableHandle(&descriptor, handle, DESCRIPTOR, 0));
    pass(own_socket, &descriptor, &place);
    close(descriptor);
}

static uint64_t receive_handle(void) {
    int descriptor = -1;
    uint64_t handle;
    pass(own_socket, &descriptor, NULL);
    MUST(cuMemImportFromShareableHandle(&handle, (void *)(long)descriptor, DESCRIPTOR) || close(descriptor));
    return handle;
}

static Address create(uint64_t *handle) {
    Properties properties = device_memory(device);
    properties.handle_types = DESCRIPTOR, properties.flags[1] = 1 /* for RDMA */;
    MUST(cuMemCreate(handle, SIZE, &properties, 0));
    Address address = map_anywhere(*handle, SIZE, device);
    MUST(cuMemsetD8_v2(address, 0, SIZE) || cuCtxSynchronize());
    return address;
}

/* Returns the address at which a write goes to every rank's `own`. */
static Address join_multicast(Address *own) {
    uint64_t object, memory;
    if (rank == 0) {
        MUST(cuMulticastCreate(&object, &(MulticastProperties){count, SIZE, DESCRIPTOR}));
        for (int to = 1; to < count; to++) send_handle(object, to);
    } else object = receive_handle();
    *own = create(&memory);
    MUST(cuMulticastAddDevice(object, device) || cuMulticastBindMem(object, 0, memory, 0, SIZE, 0));
    return map_anywhere(object, SIZE, device);
}

/* Even ranks go by a dma-buf, which they close at once, and odd ones by address. */
static volatile uint32_t *register_buffer(Address address) {
    int dma_buf;
    if (rank % 2) MUST(!ibv_reg_mr(NULL, address, SIZE, 0));
    else {
        MUST(cuMemGetHandleForAddressRange(&dma_buf, address, SIZE, 1, 0));
        MUST(!ibv_reg_dmabuf_mr(NULL, 0, SIZE, address, dma_buf, 0) || close(dma_buf));
    }
    return card_window();
}

/* A kernel that writes the round's number to the next rank, and waits for it to come from the one before. */
static Handle load_exchange(void) {
    Handle module, function;
    MUST(cuModuleLoadData(&module, ".version 7.0\n.target sm_70\n.address_size 64\n"
                                   ".visible .entry exchange(.param .u64 next, .param .u64 own, .param .u32 round) {\n"
                                   ".reg .b32 %r<3>;\n.reg .b64 %rd<3>;\n.reg .pred %p;\n"
                                   "ld.param.u64 %rd1, [next];\nld.param.u64 %rd2, [own];\nld.param.u32 %r1, [round];\n"
                                   "st.volatile.global.u32 [%rd1], %r1;\n"
                                   "WAIT:\nld.volatile.global.u32 %r2, [%rd2];\nsetp.lt.u32 %p, %r2, %r1;\n@%p bra WAIT;\n"
                                   "ret;\n}\n"));
    MUST(cuModuleGetFunction(&function, module, "exchange"));
    return function;
}

static void obey(int order) {
    if (order & RESTORE) {
        MUST(cuCheckpointProcessLock(getpid(), NULL) || cuCheckpointProcessCheckpoint(getpid(), NULL));
        MUST(cuCheckpointProcessRestore(getpid(), NULL) || cuCheckpointProcessUnlock(getpid(), NULL));
        meet();
    }
    if (order & LATE && rank > 0) usleep(500000);
}

static void work(void) {
    int devices, next = (rank + 1) % count, before = (rank + count - 1) % count, has_multicast;
    Address weights, inbox, outbox, everywhere = 0, bound = 0, registered = 0;
    volatile uint32_t *window = NULL, *outbox_window = NULL;
    uint64_t handle;
    char uuid[16];
    struct sockaddr_un place = address_of(rank);
    MUST(cuInit(0) || cuDeviceGetCount(&devices));
    use_device(device = rank % devices);
    MUST(bind(own_socket = socket(AF_UNIX, SOCK_DGRAM, 0), (struct sockaddr *)&place, sizeof place));
    MUST(cuMemAlloc_v2(&weights, WEIGHTS) || cuMemsetD32_v2(weights, rank + 100, WEIGHTS / 4));
    meet();
    if (devices < count) {
        MUST(cuMemHostRegister_v2(board->inboxes, sizeof board->inboxes, 2 /* mapped */));
        inbox = (Address)board->inboxes[rank], outbox = (Address)board->inboxes[next];
    } else {
        inbox = create(&handle);
        send_handle(handle, before);
        outbox = map_anywhere(receive_handle(), SIZE, device);
        meet();
        MUST(cuDeviceGetAttribute(&has_multicast, 132, device));
        if (has_multicast) everywhere = join_multicast(&bound), board->has_multicast = 1;
        if (strcmp(getenv("NCCL_IB_DISABLE") ?: "", "1")) {
            window = register_buffer(registered = create(&handle)), board->has_rdma = 1;
            /* A proxy registers what another rank owns. */
            if (rank == 1) outbox_window = register_buffer(outbox);
        }
    }
    Handle exchange = load_exchange();
    for (uint32_t round = 1;; round++) {
        if (rank == 0) board->order = __atomic_exchange_n(&board->wish, 0, __ATOMIC_SEQ_CST);
        meet();
        obey(board->order);
        MUST(!holds(weights, WEIGHTS, rank + 100));
        if (window) window[0] = round;
        if (outbox_window) for (int i = 0; i < DATA / 4; i++) outbox_window[DATA / 4 + i] = round * MOST + rank;
        else MUST(cuMemsetD32Async(outbox + DATA, round * MOST + rank, DATA / 4, NULL));
        if (everywhere && round % count == rank) MUST(cuMemsetD32Async(everywhere, round, DATA / 4, NULL));
        MUST(cuLaunchKernel(exchange, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&outbox, &inbox, &round}, NULL));
        int result = cuCtxSynchronize();
        if (result) board->kernel_error = result;
        MUST(result);
        meet();
        MUST(!holds(inbox + DATA, DATA, round * MOST + before));
        MUST(everywhere && !holds(bound, DATA, round));
        MUST(window && !holds(registered, 4, round));
        MUST(cuDeviceGetUuid_v2(uuid, device));
        board->gpus[rank] = uuid[15];
        if (meet(), rank == 0) board->rounds = round;
        usleep(20000);
    }
}

#define IS(word) !strcmp(line, word "\n")

int main(int argc, char **argv) {
    char line[64];
    pid_t ranks[MOST];
    pthread_barrierattr_t shared;
    count = atoi(argv[1]), hash = getpid() ^ (uintptr_t)line;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    MUST(pthread_barrierattr_init(&shared) || pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    MUST(pthread_barrier_init(&board->barrier, &shared, count));
    for (rank = 0; rank < count; rank++) if (!(ranks[rank] = fork())) work();
    while (!board->rounds && !waitpid(-1, NULL, WNOHANG)) usleep(10000);
    setlinebuf(stdout);
    printf("ready %d\n", getpid());
    for (int has_failed = !board->rounds; fgets(line, sizeof line, stdin);) {
        if (board->kernel_error) printf("a kernel has failed with %d\n", board->kernel_error);
        else if (has_failed |= waitpid(-1, NULL, WNOHANG) != 0) puts("a rank has ended");
        else if (IS("rounds")) printf("ok %d\n", board->rounds);
        else if (IS("uses")) printf("ok %s %s\n", board->has_multicast ? "multicast" : "", board->has_rdma ? "rdma" : "");
        else if (IS("gpus")) printf("ok %s\n", board->gpus);
        else if (IS("pids")) for (int i = 0; i < count; i++) printf("%s %d%s", i ? "" : "ok", ranks[i], i + 1 < count ? "" : "\n");
        else __atomic_fetch_or(&board->wish, IS("late") ? LATE : RESTORE, __ATOMIC_SEQ_CST), puts("ok");
    }
    for (int i = 0; i < count; i++) if (!waitpid(ranks[i], NULL, WNOHANG)) kill(ranks[i], SIGKILL), waitpid(ranks[i], NULL, 0);
}
