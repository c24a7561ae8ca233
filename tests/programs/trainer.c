/* A CUDA program that runs by itself, as a training job does, and ends with status 70 as soon as any of its state is
 * not what its step implies.
 *
 *   trainer LINK [worker] [partner]
 *
 * Its orders are the target of the symbolic link LINK, which a snapshot does not hold. Without the link it ends.
 *
 *   run N      goes on to step N, and prints "step STEP SUM" for each
 *   spin N     goes on without end; prints "spin N STEP" once, after a whole step
 *   exit N     ends with that status
 *
 * A worker is forked after CUDA has started, gives each step's batch through pipes, and outlives its parent.
 * A partner is a second CUDA process that adds to a buffer which it has opened by IPC.
 */
#include "driver.h"

#include <signal.h>
#include <sys/mman.h>

enum { PIECES = 16, PIECE_WORDS = 2 * MIB / 4 / PIECES };

static const char *link_name;
static Handle context, kernel, stream;

/* The current order's number, and its verb in `verb`. */
static long order(char verb[8]) {
    char text[64] = "";
    long number = 0;
    if (readlink(link_name, text, sizeof text - 1) < 0) _exit(71);
    sscanf(text, "%7s %ld", verb, &number);
    return number;
}

static void start_cuda(void) { context = use_device(0), kernel = load_increment(), stream = new_stream(); }

static void add_one(Address address, Handle on) {
    MUST(increment(kernel, address, on));
    MUST(cuStreamSynchronize(on));
}

static uint32_t first_word(Address address) {
    uint32_t word;
    MUST(cuMemcpyDtoH_v2(&word, address, 4));
    return word;
}

static Address zeros(size_t size) {
    Address address;
    MUST(cuMemAlloc_v2(&address, size));
    MUST(cuMemsetD8_v2(address, 0, size));
    MUST(cuCtxSynchronize());
    return address;
}

typedef struct { int from, to; } Peer;

static void say(Peer peer, const void *bytes, ssize_t size) { MUST(write(peer.to, bytes, size) != size); }
static int hear(Peer peer, void *bytes, ssize_t size) { return read(peer.from, bytes, size) == size; }

static Peer fork_peer(void (*life)(Peer)) {
    int down[2], up[2];
    MUST(pipe(down) || pipe(up));
    if (!fork()) {
        close(down[1]), close(up[0]);
        life((Peer){down[0], up[1]});
        _exit(0);
    }
    close(down[0]), close(up[1]);
    return (Peer){up[0], down[1]};
}

static uint32_t ask(Peer peer, uint32_t word) {
    say(peer, &word, 4);
    MUST(!hear(peer, &word, 4));
    return word;
}

static volatile uint32_t *batches;

static void work(Peer parent) {
    char verb[8] = "";
    signal(SIGPIPE, SIG_IGN);
    for (uint32_t step, batch; hear(parent, &step, 4) && (batch = ++*batches * step, write(parent.to, &batch, 4) == 4);) {}
    while (order(verb), strcmp(verb, "exit")) usleep(20000);
}

static void partner(Peer parent) {
    IpcHandle handle;
    Address shared;
    start_cuda();
    Address own = zeros(2 * MIB);
    MUST(!hear(parent, &handle, sizeof handle));
    MUST(cuIpcOpenMemHandle_v2(&shared, handle, 1));
    for (uint32_t step; hear(parent, &step, 4); say(parent, &step, 4)) {
        add_one(shared, stream), add_one(own, stream);
        step = first_word(own);
    }
}

static void *count_beside(void *unused) {
    MUST(cuCtxSetCurrent(context));
    Handle own = new_stream();
    Address counter = zeros(2 * MIB);
    for (uint32_t count = 1;; count++, usleep(5000)) {
        add_one(counter, own);
        MUST(first_word(counter) != count);
    }
    return unused;
}

int main(int count, char **words) {
    int has_worker = 0, has_partner = 0;
    Peer worker = {0}, other = {0};
    pthread_t thread;
    Address pinned_address;
    IpcHandle handle;
    link_name = words[1];
    for (int i = 2; i < count; i++) has_worker |= !strcmp(words[i], "worker"), has_partner |= !strcmp(words[i], "partner");
    setlinebuf(stdout);
    if (has_partner) other = fork_peer(partner);
    start_cuda();
    Address weights = zeros(2 * MIB), shared = zeros(2 * MIB);
    volatile uint32_t *pinned = pinned_word(&pinned_address);
    if (has_partner) {
        MUST(cuIpcGetMemHandle(&handle, shared));
        say(other, &handle, sizeof handle);
    }
    batches = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (has_worker) worker = fork_peer(work);
    pthread_create(&thread, NULL, count_beside, NULL);

    static uint32_t expected[PIECES], found[PIECES * PIECE_WORDS];
    for (uint32_t step = 0, answered = 0;; usleep(5000)) {
        char verb[8] = "";
        uint32_t number = order(verb), sum = 0;
        if (!strcmp(verb, "exit")) _exit(number);
        if (!strcmp(verb, "run") && step >= number) continue;
        step++;
        uint32_t batch = has_worker ? ask(worker, step) : step * step;
        MUST(batch != step * step || (has_worker && *batches != step));
        MUST(has_partner && (ask(other, step) != step || first_word(shared) != step));
        MUST(cuMemsetD32Async(weights + 4 * PIECE_WORDS * (step % PIECES), batch, PIECE_WORDS, stream));
        expected[step % PIECES] = batch;
        add_one(pinned_address, stream);
        MUST(*pinned != step);
        MUST(cuMemcpyDtoH_v2(found, weights, sizeof found));
        for (int i = 0; i < PIECES * PIECE_WORDS; sum += found[i++]) MUST(found[i] != expected[i / PIECE_WORDS]);
        if (!strcmp(verb, "run")) printf("step %u %u\n", step, sum);
        else if (answered != number) printf("spin %u %u\n", answered = number, step);
    }
}
