/* A program without CUDA. It prints everything by which it might notice a preload. */
#include "driver.h"

#include <dirent.h>
#include <signal.h>

static void list(const char *what, const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    printf("%s: %d\n", what, count - 2);
}

static void look_up(const char *scope, void *handle, const char *name) {
    dlerror();
    void *found = dlsym(handle, name);
    printf("%s in %s: %s", name, scope, dlerror() ? "error, " : "");
    puts(file_of(found));
}

int main(void) {
    const char *names[] = {"cuInit", "cuMemAlloc_v2", "cuGetProcAddress_v2", "cuserid", "getpid", "no_such_name"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        look_up("the default scope", RTLD_DEFAULT, names[i]);
        look_up("the program", dlopen(NULL, RTLD_NOW), names[i]);
    }
    look_up("the next file", RTLD_NEXT, "getpid");
    printf("driver loaded: %d\n", dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != NULL);
    printf("parent known: %d\n", getppid() > 0);
    list("threads", "/proc/self/task");
    list("descriptors", "/proc/self/fd");
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        printf("signal %d: %p %d\n", number, (void *)action.sa_handler, sigismember(&blocked, number));
    }
}
