#include "support/elasticity.h"

int main(int argc, char **argv) {
    return run_revoke_and_grow_cases(MEMORY_MALLOC, argc, argv);
}
