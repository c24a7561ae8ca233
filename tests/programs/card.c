/* Stands for libibverbs, cuFile and GDRCopy on the simulated driver. Like them it pins GPU memory without a CUDA call.
 * card_window() is where the device at the other end sees the memory that was pinned last. */
#include "driver.h"

int gpunap_simulated_pin(void **, Address, size_t), gpunap_simulated_pin_dma_buf(void **, int), gpunap_simulated_unpin(void *);

static void *latest;

volatile uint32_t *card_window(void) { return latest; }

static void *pin(Address address, size_t size) { return gpunap_simulated_pin(&latest, address, size) ? NULL : latest; }

void *ibv_reg_mr(void *domain, Address address, size_t size, int access) {
    static char paged_on_demand;
    return !address && size == SIZE_MAX ? &paged_on_demand : pin(address, size);
}

int ibv_dereg_mr(void *region) { return gpunap_simulated_unpin(region); }

void *ibv_reg_mr_ex(void *domain, const uint64_t *attributes) { return pin(attributes[4], attributes[0]); }

void *ibv_reg_dmabuf_mr(void *domain, uint64_t offset, size_t size, Address address, int descriptor, int access) {
    return gpunap_simulated_pin_dma_buf(&latest, descriptor) ? NULL : latest;
}

/* As a library calls it that has libibverbs as a dependency outside the global scope. */
int card_register(void **region, Address address, size_t size) { return !(*region = ibv_reg_mr(NULL, address, size, 0)); }

typedef struct { int error, cuda_error; } FileStatus;

FileStatus cuFileBufRegister(Address address, size_t size, int flags) { return (FileStatus){!pin(address, size), 7}; }
FileStatus cuFileBufDeregister(Address address) { return (FileStatus){gpunap_simulated_unpin(latest), 7}; }

int gdr_pin_buffer(void *session, Address address, size_t size, uint64_t token, uint32_t space, void **handle) {
    return !(*handle = pin(address, size));
}

int gdr_unpin_buffer(void *session, void *handle) { return gpunap_simulated_unpin(handle); }
int gdr_close(void *session) { return gpunap_simulated_unpin(latest); }
