/* The part of the CUDA driver API that the test programs use, so that they build without a toolkit. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ul << 20)

typedef uint64_t Address;
typedef void *Handle;
typedef struct { int type, id; } Location;
typedef struct { int type, handle_types; Location location; void *windows; unsigned char flags[8]; } Properties;
typedef struct { Location location; int flags; } Access;
typedef struct { unsigned char bytes[64]; } IpcHandle;
typedef struct { unsigned devices; size_t size; uint64_t handle_types, flags; } MulticastProperties;

int cuInit(unsigned), cuGetExportTable(const void **, const void *), cuDeviceGetCount(int *);
int cuGetProcAddress(const char *, void **, int, uint64_t), cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *);
int cuDevicePrimaryCtxRetain(Handle *, int), cuDevicePrimaryCtxRelease_v2(int), cuDevicePrimaryCtxReset_v2(int);
int cuDevicePrimaryCtxGetState(int, unsigned *, int *);
int cuCtxCreate_v2(Handle *, unsigned, int), cuCtxDestroy_v2(Handle), cuCtxSetCurrent(Handle), cuCtxGetCurrent(Handle *);
int cuCtxPushCurrent_v2(Handle), cuCtxPopCurrent_v2(Handle *), cuCtxSynchronize(void);
int cuCtxGetLimit(size_t *, int), cuCtxSetLimit(int, size_t);
int cuCtxEnablePeerAccess(Handle, unsigned), cuCtxDisablePeerAccess(Handle);
int cuMemGetInfo_v2(size_t *, size_t *), cuMemAlloc_v2(Address *, size_t), cuMemFree_v2(Address);
int cuMemAllocPitch_v2(Address *, size_t *, size_t, size_t, unsigned), cuMemAllocManaged(Address *, size_t, unsigned);
int cuMemAllocAsync(Address *, size_t, Handle), cuMemFreeAsync(Address, Handle);
int cuMemPoolCreate(Handle *, const void *), cuMemAllocFromPoolAsync(Address *, size_t, Handle, Handle);
int cuMemPoolExportToShareableHandle(void *, Handle, int, uint64_t), cuMemPoolExportPointer(IpcHandle *, Address);
int cuMemHostAlloc(void **, size_t, unsigned), cuMemFreeHost(void *), cuMemHostRegister_v2(void *, size_t, unsigned);
int cuMemHostGetDevicePointer_v2(Address *, void *, unsigned);
int cuMemGetAddressRange_v2(Address *, size_t *, Address), cuPointerGetAttribute(void *, int, Address);
int cuPointerGetAttributes(unsigned, int *, void **, Address), cuPointerSetAttribute(const void *, int, Address);
int cuMemcpyHtoD_v2(Address, const void *, size_t), cuMemcpyDtoH_v2(void *, Address, size_t);
int cuMemcpyDtoHAsync_v2(void *, Address, size_t, Handle), cuMemcpyPeer(Address, Handle, Address, Handle, size_t);
int cuMemsetD8_v2(Address, unsigned char, size_t), cuMemsetD32_v2(Address, unsigned, size_t);
int cuMemsetD32Async(Address, unsigned, size_t, Handle);
int cuMemAddressReserve(Address *, size_t, size_t, Address, uint64_t), cuMemAddressFree(Address, size_t);
int cuMemCreate(uint64_t *, size_t, const Properties *, uint64_t), cuMemRelease(uint64_t);
int cuMemMap(Address, size_t, size_t, uint64_t, uint64_t), cuMemUnmap(Address, size_t);
int cuMemSetAccess(Address, size_t, const Access *, size_t), cuMemGetAccess(uint64_t *, const Location *, Address);
int cuMemRetainAllocationHandle(uint64_t *, Address), cuMemGetAllocationPropertiesFromHandle(Properties *, uint64_t);
int cuMemExportToShareableHandle(void *, uint64_t, int, uint64_t);
int cuIpcGetMemHandle(IpcHandle *, Address), cuIpcOpenMemHandle_v2(Address *, IpcHandle, unsigned);
int cuIpcCloseMemHandle(Address), cuMemGetHandleForAddressRange(void *, Address, size_t, int, uint64_t);
int cuStreamCreate(Handle *, unsigned), cuStreamDestroy_v2(Handle), cuStreamSynchronize(Handle);
int cuStreamWaitValue32_v2(Handle, Address, uint32_t, unsigned), cuStreamWriteValue32_v2(Handle, Address, uint32_t, unsigned);
int cuStreamBeginCapture_v2(Handle, int), cuStreamEndCapture(Handle, Handle *), cuStreamIsCapturing(Handle, int *);
int cuThreadExchangeStreamCaptureMode(int *), cuGraphInstantiateWithFlags(Handle *, Handle, uint64_t);
int cuGraphLaunch(Handle, Handle);
int cuModuleLoadData(Handle *, const void *), cuModuleGetFunction(Handle *, Handle, const char *);
int cuLaunchKernel(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void **, void **);
int cuDeviceGetAttribute(int *, int, int), cuMemImportFromShareableHandle(uint64_t *, void *, int);
int cuMemcpyDtoD_v2(Address, Address, size_t), cuMemcpy2D_v2(const void *), cuMemcpy3D_v2(const void *);
int cuMemsetD2D8_v2(Address, size_t, unsigned char, size_t, size_t);
int cuEventCreate(Handle *, unsigned), cuEventDestroy_v2(Handle), cuEventRecord(Handle, Handle), cuEventQuery(Handle);
int cuIpcGetEventHandle(IpcHandle *, Handle), cuIpcOpenEventHandle(Handle *, IpcHandle);
int cuMulticastCreate(uint64_t *, const MulticastProperties *), cuMulticastAddDevice(uint64_t, int);
int cuMulticastBindMem(uint64_t, size_t, uint64_t, size_t, size_t, uint64_t), cuMulticastUnbind(uint64_t, int, size_t, size_t);
int cuMulticastBindMem_v2(uint64_t, int, size_t, uint64_t, size_t, size_t, uint64_t) __attribute__((weak));
int cuMulticastBindAddr(uint64_t, size_t, Address, size_t, uint64_t);
int cuMulticastBindAddr_v2(uint64_t, int, size_t, Address, size_t, uint64_t) __attribute__((weak));
int cuDeviceGetDevResource(int, void *, int), cuDevResourceGenerateDesc(Handle *, void *, unsigned);
int cuDevSmResourceSplitByCount(void *, unsigned *, const void *, void *, unsigned, unsigned);
int cuGreenCtxCreate(Handle *, Handle, int, unsigned), cuGreenCtxDestroy(Handle), cuCtxFromGreenCtx(Handle *, Handle);
int cuGreenCtxStreamCreate(Handle *, Handle, unsigned, int);

/* Ends the program unless `call` returns 0. */
#define MUST(call) must(call, #call, __LINE__)

static inline void must(int result, const char *call, int line) {
    if (result) {
        fprintf(stderr, "line %d: %s returned %d\n", line, call, result);
        _exit(70);
    }
}

/* Makes a device's primary context current. */
static inline Handle use_device(int device) {
    Handle context;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, device));
    MUST(cuCtxSetCurrent(context));
    return context;
}

static inline Handle new_stream(void) {
    Handle stream;
    MUST(cuStreamCreate(&stream, 1 /* non-blocking */));
    return stream;
}

static inline Properties device_memory(int device) { return (Properties){.type = 1, .location = {1, device}}; }

static inline int map_writable(Address address, size_t size, uint64_t handle, int device) {
    int result = cuMemMap(address, size, 0, handle, 0);
    return result ? result : cuMemSetAccess(address, size, &(Access){{1, device}, 3}, 1);
}

static inline Address map_anywhere(uint64_t handle, size_t size, int device) {
    Address address;
    MUST(cuMemAddressReserve(&address, size, 0, 0, 0) || map_writable(address, size, handle, device));
    return address;
}

/* Whether every 32-bit word of a range is `word`. */
static inline int holds(Address address, size_t size, uint32_t word) {
    uint32_t *words = malloc(size);
    MUST(cuMemcpyDtoH_v2(words, address, size));
    int is_so = words[0] == word && !memcmp(words, words + 1, size - 4);
    free(words);
    return is_so;
}

/* A word of pinned memory, and its address for the GPU. */
static inline volatile uint32_t *pinned_word(Address *address) {
    void *word;
    MUST(cuMemHostAlloc(&word, 4096, 2 /* mapped */));
    MUST(cuMemHostGetDevicePointer_v2(address, word, 0));
    return memset(word, 0, 4096);
}

enum { WORDS = 32 };

/* A kernel that adds 1 to each of the WORDS 32-bit words at an address. */
static inline Handle load_increment(void) {
    Handle module, function;
    MUST(cuModuleLoadData(&module, ".version 7.0\n.target sm_70\n.address_size 64\n"
                                   ".visible .entry increment(.param .u64 words) {\n"
                                   ".reg .b32 %r<3>;\n.reg .b64 %rd<4>;\n"
                                   "ld.param.u64 %rd1, [words];\ncvta.to.global.u64 %rd1, %rd1;\n"
                                   "mov.u32 %r1, %tid.x;\nmul.wide.u32 %rd2, %r1, 4;\nadd.s64 %rd3, %rd1, %rd2;\n"
                                   "ld.global.u32 %r2, [%rd3];\nadd.s32 %r2, %r2, 1;\nst.global.u32 [%rd3], %r2;\n"
                                   "ret;\n}\n"));
    MUST(cuModuleGetFunction(&function, module, "increment"));
    return function;
}

static inline int increment(Handle kernel, Address words, Handle stream) {
    return cuLaunchKernel(kernel, 1, 1, 1, WORDS, 1, 1, 0, stream, (void *[]){&words}, NULL);
}

/* On the simulated driver, the entry point with this symbol as a private table has it: no preload sees its calls. */
static inline void *past_the_gate(const char *symbol) {
    const struct { size_t size; void *(*find)(const char *); } *table;
    MUST(cuGetExportTable((const void **)&table, "gpunap-sim-table"));
    return table->find(symbol);
}

/* The name of the loaded file that holds `address`, without its folder. */
static inline const char *file_of(void *address) {
    Dl_info info;
    return address && dladdr(address, &info) ? basename(info.dli_fname) : "nothing";
}
