/* Shares VMM memory by descriptor, as NCCL does. Answers each line on stdin with "ok", perhaps with a value.
 * B is the number of a slot, which has a handle, a mapping and a descriptor.
 *
 *   create B                  allocates and maps
 *   export B, close B         makes its descriptor; closes it
 *   send B PATH, listen 0 PATH, receive B
 *   import B FROM             imports the descriptor of slot FROM, and maps; answers with the driver's result
 *   release B, unmap B
 *   alias B FROM              maps the handle of slot FROM
 *   write B WORD, read B      every word of the memory
 *   inherit B                 starts a copy of this program, which imports the descriptor; answers with what that reads
 */
#include "driver.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

int cuMemImportFromShareableHandle(uint64_t *, void *, int);

enum { SLOTS = 8, SIZE = 4 * MIB, DESCRIPTOR = 1 };

static struct Slot { uint64_t handle; Address address; int descriptor; } slots[SLOTS];

static void map(struct Slot *slot, uint64_t handle) {
    Properties properties;
    MUST(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
    MUST(properties.location.type != 1);
    MUST(cuMemAddressReserve(&slot->address, SIZE, 0, 0, 0));
    MUST(map_writable(slot->address, SIZE, handle, 0));
}

static int import(struct Slot *slot, long descriptor) {
    int result = cuMemImportFromShareableHandle(&slot->handle, (void *)descriptor, DESCRIPTOR);
    if (!result) map(slot, slot->handle);
    return result;
}

static uint32_t read_word(struct Slot *slot) {
    static uint32_t words[SIZE / 4];
    MUST(cuMemcpyDtoH_v2(words, slot->address, SIZE));
    for (int i = 0; i < SIZE / 4; i++) MUST(words[i] != words[0]);
    return words[0];
}

/* Sends to `to`, or receives if that is null. */
static void pass(int own, int *descriptor, struct sockaddr_un *to) {
    union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof(int))]; } control = {
        {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {to, to ? sizeof *to : 0, &byte, 1, &control, sizeof control};
    memcpy(CMSG_DATA(&control.header), descriptor, sizeof(int));
    MUST((to ? sendmsg(own, &message, 0) : recvmsg(own, &message, 0)) != 1);
    memcpy(descriptor, CMSG_DATA(&control.header), sizeof(int));
}

static int inherit(int descriptor) {
    char number[16];
    int status;
    sprintf(number, "%d", descriptor);
    pid_t child = fork();
    if (!child) {
        fcntl(descriptor, F_SETFD, 0);
        execl("/proc/self/exe", "sharer", number, NULL);
        _exit(71);
    }
    MUST(waitpid(child, &status, 0) != child || !WIFEXITED(status));
    return WEXITSTATUS(status);
}

#define IS(word) !strcmp(name, word)

int main(int count, char **words) {
    char line[256], name[32];
    int own = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    setlinebuf(stdout);
    use_device(0);
    if (count > 1) {
        MUST(import(slots, atoi(words[1])));
        return read_word(slots);
    }
    printf("ready %d\n", getpid());
    while (fgets(line, sizeof line, stdin)) {
        struct sockaddr_un place = {AF_UNIX};
        unsigned number = 0;
        long value = -1;
        sscanf(line, "%31s %u %107s", name, &number, place.sun_path);
        unsigned other = atoi(place.sun_path);
        struct Slot *slot = &slots[number % SLOTS], *from = &slots[other % SLOTS];
        if (IS("create")) {
            Properties properties = device_memory(0);
            properties.handle_types = DESCRIPTOR;
            MUST(cuMemCreate(&slot->handle, SIZE, &properties, 0));
            map(slot, slot->handle);
        } else if (IS("export")) MUST(cuMemExportToShareableHandle(&slot->descriptor, slot->handle, DESCRIPTOR, 0));
        else if (IS("close")) MUST(close(slot->descriptor));
        else if (IS("listen")) MUST(bind(own, (struct sockaddr *)&place, sizeof place));
        else if (IS("send")) pass(own, &slot->descriptor, &place);
        else if (IS("receive")) pass(own, &slot->descriptor, NULL);
        else if (IS("import")) value = import(slot, from->descriptor);
        else if (IS("release")) MUST(cuMemRelease(slot->handle));
        else if (IS("unmap")) MUST(cuMemUnmap(slot->address, SIZE));
        else if (IS("alias")) map(slot, from->handle);
        else if (IS("write")) MUST(cuMemsetD32_v2(slot->address, other, SIZE / 4) || cuCtxSynchronize());
        else if (IS("read")) value = read_word(slot);
        else if (IS("inherit")) value = inherit(slot->descriptor);
        else MUST(1);
        printf(value < 0 ? "ok\n" : "ok %ld\n", value);
    }
}
