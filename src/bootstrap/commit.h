#include "bootstrap/all_gather.h"
