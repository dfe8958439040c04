#include "support/elasticity.h"

int main(int argc, char **argv) {
    return run_shrink_cases(MEMORY_DEVICE, argc, argv);
}
