/* The old name, until the keyed layer has moved to uneven.h. */
#include "comm/uneven.h"
#define lanes_check_uneven uneven_check
