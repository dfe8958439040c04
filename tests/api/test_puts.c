#include "support/put_cases.h"

int main(int argc, char **argv) {
    return run_put_cases(MEMORY_SHARED, argc, argv);
}
