/* A CUDA program with one buffer of ones, in one of these parts:
 *
 *   fill               takes 40 MiB, says "full" and sleeps
 *   headless HANDLE    opens a buffer by CUDA IPC, says "open", and lets its main thread exit
 *   serve              prints a port, and tells each client from a thread of its own whether the buffer is "intact"
 *   term               says "ready"; on TERM prints whether it could read the buffer, and exits with 7
 *   exit               says "ready"; on a line of input exits with 7, through a handler that does the same
 */
#include "driver.h"

#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/socket.h>

static Handle context;
static Address buffer;

static const char *look(void) {
    uint32_t word = 0;
    if (cuCtxSetCurrent(context) || cuMemcpyDtoH_v2(&word, buffer, sizeof word)) return "refused";
    return word == 1 ? "intact" : "damaged";
}

static void report(void) { puts(look()); }

static void *answer_client(void *client) {
    char line[16];
    send((long)client, line, snprintf(line, sizeof line, "%s\n", look()), MSG_NOSIGNAL);
    close((long)client);
    return NULL;
}

static void serve(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int server = socket(AF_INET, SOCK_STREAM, 0), has_complained = 0;
    MUST(bind(server, (void *)&address, size) || listen(server, 512) || getsockname(server, (void *)&address, &size));
    printf("%d\n", ntohs(address.sin_port));
    for (pthread_t thread;;) {
        long client = accept(server, NULL, NULL);
        if (client >= 0) {
            pthread_create(&thread, NULL, answer_client, (void *)client), pthread_detach(thread);
        } else if (errno == EMFILE) {
            if (!has_complained++) puts("no more descriptors");
            sleep(1);
        }
    }
}

static void *sleep_on(void *nothing) {
    for (;;) pause();
    return nothing;
}

static volatile sig_atomic_t is_told;
static void note(int number) { is_told = number; }

int main(int count, char **words) {
    const char *part = count > 1 ? words[1] : "";
    const uint32_t one = 1;
    pthread_t thread;
    setlinebuf(stdout);
    context = use_device(0);
    MUST(cuMemAlloc_v2(&buffer, strcmp(part, "fill") ? 4 * MIB : 40 * MIB));
    MUST(cuMemcpyHtoD_v2(buffer, &one, sizeof one));
    if (!strcmp(part, "fill")) puts("full"), sleep_on(NULL);
    if (!strcmp(part, "serve")) serve();
    if (!strcmp(part, "headless")) {
        IpcHandle handle;
        for (int i = 0; i < 64; i++) sscanf(words[2] + 2 * i, "%2hhx", &handle.bytes[i]);
        MUST(cuIpcOpenMemHandle_v2(&buffer, handle, 1));
        pthread_create(&thread, NULL, sleep_on, NULL);
        puts("open");
        pthread_exit(NULL);
    }
    atexit(report);
    if (!strcmp(part, "term")) signal(SIGTERM, note);
    puts("ready");
    if (!strcmp(part, "exit")) getchar();
    while (!strcmp(part, "term") && !is_told) usleep(1000);
    if (is_told) report(), _exit(7);
    return 7;
}
