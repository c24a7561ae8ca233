/* Ties one buffer of 4 MiB to something outside the process, and has another of 8 MiB. Its argument is card.c as a
 * library. Answers each line on stdin with "ok", perhaps with a value.
 *
 *   tie WAY, untie WAY        see tie() and untie()
 *   fail                      a registration that the card refuses
 *   on-demand                 a registration of the whole address space, which pins nothing
 *   verify                    checks both buffers, and that a write from the other end of the tie arrives
 *   capable, export-fabric    makes the first buffer anew, capable of a fabric handle; answers with the driver's result
 *   export-event, open-event HEX, close-event, query-event
 *   hold-event, reach-event   records the event behind work that waits; lets that work end
 */
#include "driver.h"

enum { SIZE = 4 * MIB, OTHER = 8 * MIB, DESCRIPTOR = 1, FABRIC = 8 };

#define IS(text, word) !strcmp(text, word)
/* A function of the card's library, as one that takes and returns words. */
#define CARD(name) ((uint64_t (*)(uint64_t, ...))dlsym(card, #name))

static void *card;
static Address tied, other, everywhere;
static uint64_t memory, multicast, region;
static volatile uint32_t *window;
static uint32_t word = 1;
static int dma_buf;

static uint64_t create(int device, int handle_types) {
    uint64_t handle;
    Properties properties = device_memory(device);
    properties.handle_types = handle_types;
    MUST(cuMemCreate(&handle, SIZE, &properties, 0));
    return handle;
}

static void use_vmm(int handle_types) {
    MUST(cuMemFree_v2(tied));
    tied = map_anywhere(memory = create(0, handle_types), SIZE, 0);
    MUST(cuMemsetD32_v2(tied, word, SIZE / 4));
}

static void bind_to_multicast(const char *way) {
    use_vmm(DESCRIPTOR);
    MUST(cuMulticastCreate(&multicast, &(MulticastProperties){2, SIZE, DESCRIPTOR}));
    MUST(cuMulticastAddDevice(multicast, 0) || cuMulticastAddDevice(multicast, 1));
    if (IS(way, "multicast")) MUST(cuMulticastBindMem(multicast, 0, memory, 0, SIZE, 0));
    else if (IS(way, "multicast-v2")) MUST(cuMulticastBindMem_v2(multicast, 0, 0, memory, 0, SIZE, 0));
    else if (IS(way, "multicast-address")) MUST(cuMulticastBindAddr(multicast, 0, tied, SIZE, 0));
    else MUST(cuMulticastBindAddr_v2(multicast, 0, 0, tied, SIZE, 0));
    uint64_t second = create(1, DESCRIPTOR);
    MUST(cuMulticastBindMem(multicast, 0, second, 0, SIZE, 0) || cuMemRelease(second));
    everywhere = map_anywhere(multicast, SIZE, 0);
}

static void tie(const char *way) {
    if (!strncmp(way, "multicast", 9)) return bind_to_multicast(way);
    if (!strncmp(way, "dma-buf", 7)) MUST(cuMemGetHandleForAddressRange(&dma_buf, tied, SIZE, 1, 0));
    if (IS(way, "dma-buf")) return;
    if (IS(way, "dma-buf-registered")) {
        MUST(!(region = CARD(ibv_reg_dmabuf_mr)(0, 0, SIZE, tied, dma_buf, 0)) || close(dma_buf));
    } else if (IS(way, "verbs")) region = CARD(ibv_reg_mr)(0, tied, SIZE, 0);
    else if (IS(way, "verbs-versioned")) {
        region = ((uint64_t (*)(uint64_t, ...))dlvsym(card, "ibv_reg_mr", "card"))(0, tied, SIZE, 0);
    } else if (IS(way, "verbs-described")) region = CARD(ibv_reg_mr_ex)(0, (uint64_t[]){SIZE, 0, 2, 0, tied});
    else if (IS(way, "verbs-linked")) MUST(CARD(card_register)((uint64_t)&region, tied, SIZE));
    else if (IS(way, "storage")) MUST(CARD(cuFileBufRegister)(tied, SIZE, 0) != 7ul << 32);
    else if (IS(way, "gdrcopy")) MUST(CARD(gdr_pin_buffer)(1, tied, SIZE, 0, 0, &region));
    else MUST(1);
    MUST(!(window = (uint32_t *)CARD(card_window)(0)));
}

static void untie(const char *way) {
    if (everywhere) MUST(cuMemUnmap(everywhere, SIZE));
    window = NULL, everywhere = 0;
    if (IS(way, "unbind")) MUST(cuMulticastUnbind(multicast, 0, 0, SIZE));
    else if (IS(way, "release")) MUST(cuMemRelease(multicast));
    else if (IS(way, "close")) MUST(close(dma_buf));
    else if (IS(way, "deregister")) MUST(CARD(ibv_dereg_mr)(region));
    else if (IS(way, "storage")) MUST((int)CARD(cuFileBufDeregister)(tied));
    else if (IS(way, "unpin")) MUST(CARD(gdr_unpin_buffer)(1, region));
    else if (IS(way, "close-session")) MUST(CARD(gdr_close)(1));
    else MUST(1);
}

static void verify(void) {
    MUST(!holds(tied, SIZE, word) || !holds(other, OTHER, 0xabcd));
    word++;
    if (window) for (int i = 0; i < SIZE / 4; i++) window[i] = word;
    else MUST(cuMemsetD32_v2(everywhere ?: tied, word, SIZE / 4));
    MUST(!holds(tied, SIZE, word));
}

int main(int count, char **words) {
    char line[256], name[32], text[160];
    IpcHandle handle;
    Handle event = NULL;
    Address flag_address;
    setlinebuf(stdout);
    use_device(0);
    MUST(count > 1 && !(card = dlopen(words[1], RTLD_NOW)));
    Handle stream = new_stream();
    volatile uint32_t *flag = pinned_word(&flag_address);
    MUST(cuMemAlloc_v2(&tied, SIZE) || cuMemsetD32_v2(tied, word, SIZE / 4));
    MUST(cuMemAlloc_v2(&other, OTHER) || cuMemsetD32_v2(other, 0xabcd, OTHER / 4));
    printf("ready %d\n", getpid());
    while (fgets(line, sizeof line, stdin)) {
        char value[160] = "";
        sscanf(line, "%31s %159s", name, text);
        if (IS(name, "tie")) tie(text);
        else if (IS(name, "untie")) untie(text);
        else if (IS(name, "fail")) MUST(CARD(ibv_reg_mr)(0, tied, 100 * SIZE, 0) != 0);
        else if (IS(name, "on-demand")) MUST(!CARD(ibv_reg_mr)(0, 0, SIZE_MAX, 64));
        else if (IS(name, "verify")) verify();
        else if (IS(name, "capable")) use_vmm(FABRIC);
        else if (IS(name, "export-fabric")) sprintf(value, "%d", cuMemExportToShareableHandle(&handle, memory, FABRIC, 0));
        else if (IS(name, "export-event")) {
            MUST(cuEventCreate(&event, 6 /* for IPC, without timing */) || cuIpcGetEventHandle(&handle, event));
            for (int i = 0; i < 64; i++) sprintf(value + 2 * i, "%02x", handle.bytes[i]);
        } else if (IS(name, "open-event")) {
            for (int i = 0; i < 64; i++) sscanf(text + 2 * i, "%2hhx", &handle.bytes[i]);
            MUST(cuIpcOpenEventHandle(&event, handle));
        } else if (IS(name, "close-event")) MUST(cuEventDestroy_v2(event));
        else if (IS(name, "query-event")) sprintf(value, "%d", cuEventQuery(event));
        else if (IS(name, "hold-event")) MUST(cuStreamWaitValue32_v2(stream, flag_address, *flag + 1, 0) || cuEventRecord(event, stream));
        else if (IS(name, "reach-event")) ++*flag, MUST(cuStreamSynchronize(stream));
        else MUST(1);
        printf(*value ? "ok %s\n" : "ok\n", value);
    }
}
