#include "socket/tcp.h"
