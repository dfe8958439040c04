#include "transport/routes.h"

const char tcp_carrier = 0;
