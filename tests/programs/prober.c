/* Looks for the libraries that pin GPU memory while they are absent, and then uses its arguments: two copies of card.c. */
#include "driver.h"

#include <errno.h>

__attribute__((weak)) void *ibv_reg_mr(void *, Address, size_t, int);
__attribute__((weak)) int ibv_dereg_mr(void *), cuFileBufRegister(Address, size_t, int);

int main(int count, char **words) {
    MUST(count != 3 || dlsym(RTLD_DEFAULT, "ibv_reg_mr") || !dlerror() || dlsym(RTLD_DEFAULT, "cuFileBufRegister"));
    MUST(ibv_reg_mr(NULL, 4096, 4096, 0) || errno != ENOSYS);
    MUST(ibv_dereg_mr(NULL) != ENOSYS || cuFileBufRegister(4096, 4096, 0) != 5001);
    use_device(0);
    void *cards[] = {dlopen(words[1], RTLD_NOW), dlopen(words[2], RTLD_NOW)};
    MUST(!cards[0] || !cards[1] || cards[0] == cards[1]);
    for (int turn = 0; turn < 4; turn++) {
        Address address;
        void *region, *card = cards[turn % 2];
        MUST(cuMemAlloc_v2(&address, 4 * MIB));
        MUST(((int (*)(void **, Address, size_t))dlsym(card, "card_register"))(&region, address, 4 * MIB));
        MUST(((void *(*)(void))dlsym(card, "card_window"))() != region);
    }
}
