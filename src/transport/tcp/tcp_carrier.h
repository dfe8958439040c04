#include "transport/routes.h"
