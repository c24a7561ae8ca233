/* A CUDA program that writes to two buffers of 8 MiB in every way that dirty tracking follows, and in some that it
 * cannot. It obeys lines as puppet.c does. AT is an offset into the first buffer; every write has a new value.
 *
 *   load text|file|wrapper|kernel|function   unloads the kernels, and loads them in that way
 *   stamp|packed|configured AT WORDS         an affine kernel: by kernelParams, by `extra`, by cuLaunchKernelEx
 *   scatter AT, stray AT                     a kernel whose index is data; the stray one lands in the second buffer
 *   bundle AT WORD                           a scatter whose struct of 41 words names the second buffer in that one
 *   chase AT                                 a kernel whose pointer is data
 *   upload|copy|peer|fill8|fill16|fill32 AT BYTES, value AT
 *   copy2d|fill2d AT PITCH, copy3d AT PITCH  three rows of 64 bytes, and two layers of them four rows apart
 *   record AT, update AT                     a graph that stamps AT, and copies and fills the two chunks after it
 *   retarget AT, replay                      moves the graph's stamp; launches the graph
 *   alias AT                                 fills through a second mapping of a third buffer, made at first use
 *   unseen AT                                fills through the driver's own function, past every hook
 *   table runtime|other                      asks for a private table of the driver
 *   spin THREADS LAUNCHES                    each thread stamps ever new places
 *   sum                                      answers with a hash of all buffers
 */
#include "driver.h"

enum { SIZE = 8 * MIB, CHUNK = 65536, DEVICE = 2 };

typedef struct { size_t x, y; int type; void *host; Address device; Handle array; size_t pitch; } Flat;
typedef struct { size_t x, y, z, level; int type; void *host; Address device; Handle array, context; size_t pitch, height; } Solid;
typedef struct { Flat from, to; size_t width, height; } Copy2d;
typedef struct { Solid from, to; size_t width, height, depth; } Copy3d;
typedef struct { unsigned grid[3], block[3], shared; Handle stream; void *attributes; unsigned count; } Configuration;
typedef struct { Handle function; unsigned grid[3], block[3], shared; void **params, **extra; Handle kernel, context; } KernelNode;

int cuModuleLoad(Handle *, const char *), cuModuleUnload(Handle), cuLibraryUnload(Handle);
int cuLibraryLoadData(Handle *, const void *, void *, void *, unsigned, int *, void **, unsigned);
int cuLibraryGetKernel(Handle *, Handle, const char *), cuKernelGetFunction(Handle *, Handle);
int cuLaunchKernelEx(const Configuration *, Handle, void **, void **), cuGetExportTable(const void **, const void *);
int cuMemcpyDtoD_v2(Address, Address, size_t), cuMemcpyDtoDAsync_v2(Address, Address, size_t, Handle);
int cuMemsetD16_v2(Address, unsigned short, size_t);
int cuMemsetD2D32_v2(Address, size_t, unsigned, size_t, size_t);
int cuGraphGetNodes(Handle, Handle *, size_t *), cuGraphNodeGetType(Handle, int *);
int cuGraphExecUpdate_v2(Handle, Handle, void *), cuGraphExecKernelNodeSetParams_v2(Handle, Handle, const KernelNode *);

#define REGISTERS ".reg .pred %p<2>;\n.reg .b32 %r<8>;\n.reg .b64 %rd<6>;\n"
static const char PTX[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry stamp(.param .u32 n, .param .u64 out, .param .u32 add) {\n" REGISTERS
    "ld.param.u32 %r1, [n];\nld.param.u64 %rd1, [out];\nld.param.u32 %r2, [add];\n"
    "mov.u32 %r3, %ctaid.x;\nmov.u32 %r4, %ntid.x;\nmov.u32 %r5, %tid.x;\nmad.lo.s32 %r3, %r3, %r4, %r5;\n"
    "setp.ge.u32 %p1, %r3, %r1;\n@%p1 bra END;\nmul.wide.u32 %rd2, %r3, 4;\nadd.s64 %rd1, %rd1, %rd2;\n"
    "ld.global.u32 %r6, [%rd1];\nadd.s32 %r6, %r6, %r2;\nst.global.u32 [%rd1], %r6;\nEND:\nret;\n}\n"
    ".visible .entry scatter(.param .u64 out, .param .u64 index, .param .u32 value) {\n" REGISTERS
    "ld.param.u64 %rd1, [out];\nld.param.u64 %rd2, [index];\nld.param.u32 %r1, [value];\nld.global.s32 %r2, [%rd2];\n"
    "mul.wide.s32 %rd3, %r2, 256;\nadd.s64 %rd1, %rd1, %rd3;\nst.global.u32 [%rd1], %r1;\nret;\n}\n"
    ".visible .entry bundle(.param .u32 value, .param .align 8 .b8 all[328], .param .u64 index) {\n" REGISTERS
    "ld.param.u64 %rd1, [all];\nld.param.u64 %rd2, [index];\nld.param.u32 %r1, [value];\nld.global.s32 %r2, [%rd2];\n"
    "mul.wide.s32 %rd3, %r2, 256;\nadd.s64 %rd1, %rd1, %rd3;\nst.global.u32 [%rd1], %r1;\nret;\n}\n"
    ".visible .entry chase(.param .u64 place, .param .u32 value) {\n" REGISTERS
    "ld.param.u64 %rd1, [place];\nld.param.u32 %r1, [value];\nld.global.u64 %rd2, [%rd1];\n"
    "st.global.u32 [%rd2], %r1;\nret;\n}\n";

static Handle context, stream, module, library, stamp, scatter, bundle, chase, graph, executable;
static Address first, second, small, third, alias;
static unsigned value = 0x01010101;
static unsigned char host[SIZE];

/* The PTX in a fatbin, in the wrapper that the CUDA runtime passes. */
static const void *wrapped(void) {
    enum { PADDED = (sizeof PTX + 7) / 8 * 8 };
    static struct { uint32_t magic; uint16_t version, header; uint64_t size; uint32_t entry[16]; char text[PADDED]; } fatbin = {
        0xba55ed50, 1, 16, 64 + PADDED, {0x01010001, 64, PADDED, 0, 0, 0, 0x70000, 70, 0, 0, 0x11}};
    static const struct { int magic, version; const void *data, *unused; } wrapper = {0x466243b1, 1, &fatbin};
    strcpy(fatbin.text, PTX);
    return &wrapper;
}

static void load(const char *way) {
    MUST(cuCtxSynchronize());
    if (module) MUST(cuModuleUnload(module));
    if (library) MUST(cuLibraryUnload(library));
    module = library = NULL;
    if (!strcmp(way, "text")) {
        MUST(cuModuleLoadData(&module, PTX));
    } else if (!strcmp(way, "file")) {
        char path[] = "/tmp/scribe-XXXXXX";
        int file = mkstemp(path);
        MUST(write(file, PTX, sizeof PTX - 1) != sizeof PTX - 1 || close(file));
        MUST(cuModuleLoad(&module, path) | unlink(path));
    } else if (!strcmp(way, "wrapper")) {
        MUST(cuLibraryLoadData(&library, wrapped(), NULL, NULL, 0, (int[]){1 /* preserved */}, (void *[]){(void *)1}, 1));
    } else {
        char *text = strdup(PTX);
        MUST(cuLibraryLoadData(&library, text, NULL, NULL, 0, NULL, NULL, 0));
        free(memset(text, '}', sizeof PTX));
    }
    const char *names[] = {"stamp", "scatter", "bundle", "chase"};
    Handle *handles[] = {&stamp, &scatter, &bundle, &chase};
    for (int i = 0; i < 4; i++) {
        MUST(module ? cuModuleGetFunction(handles[i], module, names[i]) : cuLibraryGetKernel(handles[i], library, names[i]));
        if (!strcmp(way, "function")) MUST(cuKernelGetFunction(handles[i], *handles[i]));
    }
}

static int launch(Handle kernel, unsigned threads, void **params, void **extra) {
    return cuLaunchKernel(kernel, (threads + 31) / 32, 1, 1, threads == 1 ? 1 : 32, 1, 1, 0, stream, params, extra);
}

static Handle capture(Address to) {
    Handle captured;
    unsigned words = 8;
    MUST(cuStreamBeginCapture_v2(stream, 0));
    MUST(launch(stamp, words, (void *[]){&words, &to, &value}, NULL));
    MUST(cuMemcpyDtoDAsync_v2(to + CHUNK, to, 64, stream));
    MUST(cuMemsetD32Async(to + 2 * CHUNK, value, 16, stream));
    MUST(cuStreamEndCapture(stream, &captured));
    return captured;
}

static void retarget(Address to) {
    Handle nodes[3];
    size_t count = 3;
    unsigned words = 8;
    KernelNode params = {stamp, {1, 1, 1}, {32, 1, 1}, 0, (void *[]){&words, &to, &value}};
    MUST(cuGraphGetNodes(graph, nodes, &count));
    for (int i = 0, type; i < 3; i++) {
        MUST(cuGraphNodeGetType(nodes[i], &type));
        if (type == 0) MUST(cuGraphExecKernelNodeSetParams_v2(executable, nodes[i], &params));
    }
}

static void map_twice(void) {
    uint64_t memory;
    Properties properties = device_memory(0);
    MUST(cuMemCreate(&memory, SIZE, &properties, 0));
    MUST(cuMemAddressReserve(&third, SIZE, 0, 0, 0) || map_writable(third, SIZE, memory, 0));
    MUST(cuMemAddressReserve(&alias, SIZE, 0, 0, 0) || map_writable(alias, SIZE, memory, 0));
    MUST(cuMemsetD8_v2(third, 3, SIZE));
}

static int fill_unseen(Address to) {
    void *(*real_dlsym)(void *, const char *) = dlvsym(dlopen("libc.so.6", RTLD_NOW), "dlsym", "GLIBC_2.2.5");
    if (!real_dlsym) real_dlsym = dlvsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym", "GLIBC_2.2.5");
    int (*fill)(Address, unsigned, size_t) = real_dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemsetD32_v2");
    return fill(to, value, 16);
}

static void *spin(void *launches) {
    MUST(cuCtxSetCurrent(context));
    for (size_t i = 0; i < (size_t)launches; i++) {
        Address to = first + i * 4 % MIB;
        MUST(launch(stamp, 1, (void *[]){&(unsigned){1}, &to, &i}, NULL));
    }
    return NULL;
}

static uint64_t sum(void) {
    uint64_t hash = 0, word;
    for (Address *buffer = (Address[]){first, second, third, 0}; *buffer; buffer++) {
        MUST(cuMemcpyDtoH_v2(host, *buffer, SIZE));
        for (size_t at = 0; at < SIZE; at += 8) hash = (hash ^ hash >> 29 ^ *(uint64_t *)memcpy(&word, host + at, 8)) * 0x100000001b3;
    }
    return hash;
}

#define IS(name) (!strcmp(verb, name))

static int obey(const char *verb, const char *word, size_t n) {
    size_t at = strtoul(word, NULL, 10);
    Address to = first + at;
    unsigned words = n;
    value += 0x01010101;
    /* `small` is left to the driver. It holds the source of copies, and the data of the kernels that read some. */
    if (!IS("replay")) MUST(cuMemsetD32_v2(small, value, 1024) || cuCtxSynchronize());
    if (IS("load")) return load(word), 0;
    if (IS("stamp")) return launch(stamp, words, (void *[]){&words, &to, &value}, NULL);
    if (IS("packed")) {
        struct { unsigned words; Address to; unsigned value; } packed = {words, to, value};
        return launch(stamp, words, NULL, (void *[]){(void *)1, &packed, (void *)2, &(size_t){20}, NULL});
    }
    if (IS("configured")) {
        Configuration configuration = {{(words + 63) / 64, 1, 1}, {64, 1, 1}, 0, stream};
        return cuLaunchKernelEx(&configuration, stamp, (void *[]){&words, &to, &value}, NULL);
    }
    if (IS("scatter") || IS("stray")) {
        MUST(cuMemsetD32_v2(small, (int64_t)(IS("stray") ? second + at - first : at) / 256, 1) || cuCtxSynchronize());
        return launch(scatter, 1, (void *[]){&first, &small, &value}, NULL);
    }
    if (IS("bundle")) {
        Address all[42] = {first, 1, -1};
        all[n] = second + SIZE - 1;
        MUST(cuMemsetD32_v2(small, at / 256, 1) || cuCtxSynchronize());
        return launch(bundle, 1, (void *[]){&value, all, &small}, NULL);
    }
    if (IS("chase")) return cuMemcpyHtoD_v2(small, &to, 8) || cuCtxSynchronize() || launch(chase, 1, (void *[]){&small, &value}, NULL);
    if (IS("upload")) return cuMemcpyHtoD_v2(to, memset(host, value, n), n);
    if (IS("copy")) return cuMemcpyDtoD_v2(to, small, n);
    if (IS("peer")) return cuMemcpyPeer(to, context, small, context, n);
    if (IS("fill8")) return cuMemsetD8_v2(to, value, n);
    if (IS("fill16")) return cuMemsetD16_v2(to, value, n / 2);
    if (IS("fill32")) return cuMemsetD32_v2(to, value, n / 4);
    if (IS("fill2d")) return cuMemsetD2D32_v2(to, n, value, 16, 3);
    if (IS("value")) return cuStreamWriteValue32_v2(stream, to, value, 0);
    if (IS("copy2d")) {
        Flat target = {.x = at % n, .y = at / n, .type = DEVICE, .device = first, .pitch = n};
        return cuMemcpy2D_v2(&(Copy2d){{.type = DEVICE, .device = small, .pitch = 64}, target, 64, 3});
    }
    if (IS("copy3d")) {
        Solid target = {.x = at % n, .y = at / n % 4, .z = at / n / 4, .type = DEVICE, .device = first, .pitch = n, .height = 4};
        return cuMemcpy3D_v2(&(Copy3d){{.type = DEVICE, .device = small, .pitch = 64, .height = 3}, target, 64, 3, 2});
    }
    if (IS("record")) return cuGraphInstantiateWithFlags(&executable, graph = capture(to), 0);
    if (IS("update")) return cuGraphExecUpdate_v2(executable, capture(to), (uint64_t[3]){0});
    if (IS("retarget")) return retarget(to), 0;
    if (IS("replay")) return cuGraphLaunch(executable, stream);
    if (IS("alias")) return third ? cuMemsetD32_v2(alias + at, value, 16) : (map_twice(), 0);
    if (IS("unseen")) return fill_unseen(to);
    if (IS("table")) {
        const char *runtime = "\x6b\xd5\xfb\x6c\x5b\xf4\xe7\x4a\x89\x87\xd9\x39\x12\xfd\x9d\xf9";
        return cuGetExportTable(&(const void *){NULL}, strcmp(word, "runtime") ? "no table has this" : runtime), 0;
    }
    if (IS("spin")) {
        pthread_t threads[at];
        for (size_t i = 0; i < at; i++) MUST(pthread_create(&threads[i], NULL, spin, (void *)n));
        for (size_t i = 0; i < at; i++) MUST(pthread_join(threads[i], NULL));
        return 0;
    }
    return -1;
}

int main(void) {
    char line[128];
    setvbuf(stdout, NULL, _IOLBF, 0);
    context = use_device(0);
    stream = new_stream();
    MUST(cuMemAlloc_v2(&first, SIZE) || cuMemAlloc_v2(&second, SIZE) || cuMemAlloc_v2(&small, 4096));
    MUST(cuMemsetD8_v2(first, 0xf1, SIZE) || cuMemsetD8_v2(second, 0xf2, SIZE));
    load("text");
    printf("ready %d\n", getpid());
    while (fgets(line, sizeof line, stdin)) {
        char verb[32] = "", word[32] = "";
        size_t n = 0;
        sscanf(line, "%31s %31s %zu", verb, word, &n);
        if (IS("sum")) {
            printf("ok %lx\n", sum());
            continue;
        }
        int result = obey(verb, word, n);
        MUST(cuCtxSynchronize());
        result ? printf("error %d\n", result) : puts("ok");
    }
}
